import sys

from bundlerec.cli import main

sys.exit(main())

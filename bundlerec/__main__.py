import sys

from bundlerec.cli import command

sys.exit(command())

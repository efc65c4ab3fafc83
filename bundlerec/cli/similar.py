"""List the bundles most like some bundles, or the items most like some items.

usage: bundlerec similar run=RUN bundles=[a,b] | items=[x,y] [k=10] [out=FILE] [device=auto]

example:
  bundlerec similar run=runs/a bundles=[0,1] k=5
"""

import bundlerec
from bundlerec.cli.arguments import IDS, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_arrow


def run(arguments: Arguments) -> None:
    settings = arguments.only(run=TEXT, bundles=IDS, items=IDS, k=WHOLE, out=TEXT, device=TEXT)
    require(settings, "run")
    print_arrow(bundlerec.similar(**settings))

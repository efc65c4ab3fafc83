"""Show which of a user's bundles and items add most to a bundle's score.

usage: bundlerec explain run=RUN user=ID [bundle=ID] [k=10] [out=FILE] [device=auto]

  bundle=  by default the user's first recommendation

A contribution is how far the score falls when that one thing is left out of the history.

example:
  bundlerec explain run=runs/a user=0 k=5
"""

import bundlerec
from bundlerec.cli.arguments import ID, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_arrow


def run(arguments: Arguments) -> None:
    settings = arguments.only(run=TEXT, user=ID, bundle=ID, k=WHOLE, out=TEXT, device=TEXT)
    require(settings, "run", "user")
    print_arrow(bundlerec.explain(**settings))

"""usage: bundlerec refit run=RUN out=RUN2 [device=auto] [parallel.tables=auto ...]

The result has seen the newest sales, so serve it. Nothing is left to test it on: its figures are RUN's.

example:
  bundlerec refit run=runs/shop out=runs/live
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require
from bundlerec.cli.printing import say


def run(arguments: Arguments) -> None:
    paths, overrides = arguments.split(run=TEXT, out=TEXT)
    require(paths, "run", "out")
    metrics = bundlerec.refit(*overrides, **paths)
    say(f"{paths['out']} holds {metrics['model']}, trained on all the data for {metrics['epochs']} epochs.")

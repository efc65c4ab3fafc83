"""Print a trained model's metrics beside chance, popularity and overlap.

usage: bundlerec evaluate run=RUN [device=auto]

  run=  a run folder, or a copy of its model/ folder

example:
  bundlerec evaluate run=runs/a
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require
from bundlerec.cli.printing import print_metrics


def run(arguments: Arguments) -> None:
    settings = arguments.only(run=TEXT, device=TEXT)
    require(settings, "run")
    print_metrics(bundlerec.evaluate(**settings))

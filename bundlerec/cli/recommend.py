"""List the best bundles for some users, or for all.

usage: bundlerec recommend run=RUN [users=[a,b]] [k=20] [history=all|train] [out=FILE] [device=auto]

  run=      a run folder, or a copy of its model/ folder
  users=    your own ids; one that is unknown gets popular bundles, marked as the fallback
  history=  all: never offer a bundle that the user has in any split (default)
            train: forget validation and test, which gives the lists that were evaluated
  out=      a .csv, .parquet or .jsonl file; without it, a table on the terminal

example:
  bundlerec recommend run=runs/a users=[0,1] k=10
"""

import bundlerec
from bundlerec.cli.arguments import IDS, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_arrow


def run(arguments: Arguments) -> None:
    settings = arguments.only(run=TEXT, users=IDS, k=WHOLE, history=TEXT, out=TEXT, device=TEXT)
    require(settings, "run")
    if (table := bundlerec.recommend(**settings)) is not None:
        print_arrow(table)

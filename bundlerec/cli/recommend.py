"""List the best bundles for some users, for all, or for a history that belongs to no user.

usage: bundlerec recommend run=RUN [users=[a,b] | items=[x] bundles=[p]] [k=20] [key=value ...] [out=FILE]

  run=             a run folder, or a copy of its model/ folder
  users=           your own ids; one that is unknown gets popular bundles, marked as the fallback
  items=, bundles= the history of one user whom the model has not seen
  allow=[p,q]      only these bundles
  deny=[p,q]       none of these
  unavailable=[x]  no bundle that holds one of these items, or is one of these SKUs
  new_bundles='{name: [x, y]}'  more bundles to choose from, with no retraining
  repeats=true     also offer what the user has already
  history=all      or train, which forgets validation and test
  ranker=model     or a rule: popularity, overlap
  out=             a .csv, .parquet or .jsonl file; without it, a table on the terminal
  max_drop=0.2     keep the table in out= if the new one has lost more than this share of its rows

Any list can come from a file with one id on each line: deny=@file.txt

example:
  bundlerec recommend run=runs/a users=[0,1] k=10
"""

import bundlerec
from bundlerec.cli.arguments import IDS, NAMED_IDS, NUMBER, SWITCH, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_arrow


def run(arguments: Arguments) -> None:
    settings = arguments.only(
        **dict.fromkeys(["run", "history", "ranker", "out", "device"], TEXT),
        **dict.fromkeys(["users", "items", "bundles", "allow", "deny", "unavailable"], IDS),
        k=WHOLE,
        max_drop=NUMBER,
        repeats=SWITCH,
        new_bundles=NAMED_IDS,
    )
    require(settings, "run")
    print_arrow(bundlerec.recommend(**settings))

"""Compose new bundles for some users, for all, or for a list of items.

usage: bundlerec generate run=RUN [users=[a,b] | items=[x,y]] [size=N] [key=value ...] [out=FILE]

  run=          a run of a model that generates, or a copy of its model/ folder
  items=        a history with no user
  size=         items in a bundle; without it the model decides
  count=1       different bundles for each user
  method=beam   beam: the likeliest bundles; sample: varied ones, by temperature=1 and seed=0
  include=[x]   items that every bundle must hold
  exclude=[x]   items that none may hold
  unavailable=  the same, but ids that the model does not know are passed over
  new_only=true only items that the user does not have, apart from include=
  guidance=0.75 from 0 to below 1: how far to lean towards the items of the user's best-ranked bundles
  history=all   or train, as in recommend
  out=          a .csv, .parquet or .jsonl file; without it, a table on the terminal

example:
  bundlerec generate run=runs/c users=[0,1] size=5 count=2 new_only=true
"""

import bundlerec
from bundlerec.cli.arguments import IDS, NUMBER, SWITCH, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_arrow


def run(arguments: Arguments) -> None:
    settings = arguments.only(
        **dict.fromkeys(["run", "method", "history", "out", "device"], TEXT),
        **dict.fromkeys(["users", "items", "include", "exclude", "unavailable"], IDS),
        **dict.fromkeys(["size", "count", "seed"], WHOLE),
        **dict.fromkeys(["temperature", "guidance"], NUMBER),
        new_only=SWITCH,
    )
    require(settings, "run")
    print_arrow(bundlerec.generate(**settings))

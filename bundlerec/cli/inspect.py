"""Describe a data set: sizes, sparsity, what the held-out pairs can show, the leak, and the rules' scores.

usage: bundlerec inspect data=DATA [item_history=published|rebuilt] [repeats=false]

  item_history=rebuilt  replace each user's items by those of their training bundles, which cannot leak

example:
  bundlerec inspect data=clothing
"""

import bundlerec
from bundlerec.cli.arguments import SWITCH, TEXT, Arguments, require
from bundlerec.cli.printing import describe_leak, print_data, print_rankers, print_support, say


def run(arguments: Arguments) -> None:
    settings = arguments.only(data=TEXT, item_history=TEXT, repeats=SWITCH)
    require(settings, "data")
    found = bundlerec.inspect(**settings)
    print_data(found)
    print_support(found)
    if not found["objection"]:
        say(f"\n{describe_leak(found['leak'])}\n")
        print_rankers(found["baselines"])

"""usage: bundlerec inspect data=DATA [item_history=published|rebuilt] [repeats=false]

example:
  bundlerec inspect data=clothing
"""

import bundlerec
from bundlerec.cli.arguments import Arguments
from bundlerec.cli.printing import describe_leak, print_data, print_rankers, print_splits, say
from bundlerec.requests import InspectRequest

REQUESTS = [InspectRequest]


def run(arguments: Arguments) -> None:
    settings = arguments.request(*REQUESTS)
    found = bundlerec.inspect(**settings)
    print_data(found)
    print_splits(found)
    if found["support"] and not found["objection"]:
        say(f"\n{describe_leak(found['leak'])}\n")
        print_rankers(found["baselines"])

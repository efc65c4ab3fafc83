"""Print a trained model's metrics beside chance and the rules, whole and by slice.

usage: bundlerec evaluate run=RUN [test_users=100000] [repeats=true] [device=auto]

  run=         a run folder, or a copy of its model/ folder
  test_users=  the size of the fixed sample of users, where there are more
  repeats=     whether bundles that a user has are offered and counted; by default as in training

example:
  bundlerec evaluate run=runs/a
"""

import bundlerec
from bundlerec.cli.arguments import SWITCH, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import SHOWN_METRICS, print_metrics, print_table, say


def run(arguments: Arguments) -> None:
    settings = arguments.only(run=TEXT, device=TEXT, test_users=WHOLE, repeats=SWITCH)
    require(settings, "run")
    results = bundlerec.evaluate(**settings)
    print_metrics(results)
    if results["objection"]:
        return
    for title, columns in {"slices": ["users", *SHOWN_METRICS], "heads": list(SHOWN_METRICS)}.items():
        if title in results:
            say()
            print_table(
                [f"test {title}", *columns],
                [[name, *map(row.get, columns)] for name, row in results[title].items()],
            )
    say(f"\n{results['coverage@20']:.1%} of the catalogue is in some test user's top 20.")

"""usage: bundlerec demo [out=RUN] [key=value ...]
       bundlerec demo export=FOLDER

  export=  only write a generated shop's CSV files, on which to try `bundlerec import`
  out=     keep the run in this folder
  The other settings are those of `bundlerec train`.

example:
  bundlerec demo out=runs/demo
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments
from bundlerec.cli.printing import print_arrow, print_metrics, say


def run(arguments: Arguments) -> None:
    paths, overrides = arguments.split(out=TEXT, export=TEXT)
    if "export" in paths:
        bundlerec.demo_export(arguments.only(export=TEXT)["export"])
        say(f"{paths['export']} holds orders.csv, catalogue.csv and products.csv. All of it is generated.")
        return
    result = bundlerec.demo(*overrides, **paths)
    say("A generated shop. Most customers keep to one theme, such as camping or coffee.\n")
    print_metrics(result.metrics)
    for heading, table in {
        "recommend: kits for three customers": result.recommendations,
        "generate: a new bundle, of items that the first of them does not have": result.composed,
        "complete: what goes with the item 0001 in a cart": result.completed,
        "propose: bundles that the shop might create": result.proposed,
    }.items():
        if table is not None:
            say(f"\n{heading}\n")
            print_arrow(table)

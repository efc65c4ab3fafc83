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
    say("A generated shop. Each id starts with the taste planted in it, which the model cannot see.\n")
    print_metrics(result.metrics)
    say()
    print_arrow(result.recommendations)
    if result.composed is not None:
        say("\nA new bundle, of items that the user does not have:\n")
        print_arrow(result.composed)

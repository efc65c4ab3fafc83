"""Turn a shop's own tables into a data set.

usage: bundlerec import orders=FILE [bundle_item=FILE] [items=FILE] out=DIR [key=value ...]
       bundlerec import user_bundle=FILE bundle_item=FILE [user_item=FILE] [items=FILE] out=DIR

A FILE is CSV, TSV, JSON Lines (any of them gzipped) or Parquet, or a glob of such in quotes.

  orders=        order lines: customer, SKU, and if you have them order, time, quantity and parent SKU
  bundle_item=   the catalogue: bundle, item; not needed if the order lines have a parent SKU
  user_bundle=, user_item=   instead of orders=, who bought which bundles and which items
  items=, bundles=           titles
  user_column=   names a column that has no usual name; so do bundle_column=, item_column=, order_column=,
                 time_column=, quantity_column=, parent_column= and title_column=
  split=auto     time if the sales have one, and else random (7:1:2, by seed=0)
  valid_from=, test_from=    the cuts, such as 2026-10-01
  dates=dmy|mdy  encoding=cp1252  trim=true|false    for a file that is ambiguous without them

example:
  bundlerec import orders=orders.csv bundle_item=catalogue.csv items=products.csv out=data/shop
"""

import bundlerec
from bundlerec.cli.arguments import SWITCH, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_data, print_support


def run(arguments: Arguments) -> None:
    from bundlerec.importing.columns import FORMS, USUAL_NAMES

    texts = [*FORMS, *(f"{role}_column" for role in USUAL_NAMES)]
    texts += ["out", "split", "valid_from", "test_from", "dates", "encoding"]
    settings = arguments.only(**dict.fromkeys(texts, TEXT), seed=WHOLE, trim=SWITCH)
    require(settings, "out")
    found = bundlerec.import_data(**settings)
    print_data(found)
    print_support(found)

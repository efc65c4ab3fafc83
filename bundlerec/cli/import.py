"""usage: bundlerec import orders=FILE [bundle_item=FILE] [items=FILE] out=DIR [key=value ...]
       bundlerec import user_bundle=FILE bundle_item=FILE [user_item=FILE] [items=FILE] out=DIR

A FILE is CSV, TSV, JSON (any of them gzipped), Parquet or a workbook; or a folder or a quoted glob of such.

  orders=        order lines: customer, SKU, and if you have them order, time, quantity, status and parent SKU
  bundle_item=   the catalogue: bundle, item; not needed if the order lines have a parent SKU
  user_bundle=, user_item=   instead of orders=, who bought which bundles and which items
  items=, bundles=           titles, categories, prices and costs
  user_column=   names a column, or none; so do bundle_column=, item_column=, order_column=, time_column=,
                 quantity_column=, status_column=, parent_column=, title_column=, price_column= and so on.
                 For one table alone: orders.item_column=

example:
  bundlerec import orders=orders.csv bundle_item=catalogue.csv items=products.csv out=data/shop
"""

import bundlerec
from bundlerec.cli.arguments import TEXT, Arguments, require
from bundlerec.cli.printing import print_data, print_splits
from bundlerec.importing.request import COLUMN_SETTINGS, IMPORTED, ImportRequest

REQUESTS = [ImportRequest]


def run(arguments: Arguments) -> None:
    settings = arguments.request(*REQUESTS, **dict.fromkeys([*IMPORTED, *COLUMN_SETTINGS, "out"], TEXT))
    require(settings, "out")
    found = bundlerec.import_data(**settings)
    print_data(found)
    print_splits(found)

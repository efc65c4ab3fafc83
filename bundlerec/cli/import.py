"""Turn a shop's own tables into a data set.

usage: bundlerec import orders=FILE [bundle_item=FILE] [items=FILE] out=DIR [key=value ...]
       bundlerec import user_bundle=FILE bundle_item=FILE [user_item=FILE] [items=FILE] out=DIR

A FILE is CSV, TSV, JSON (any of them gzipped), Parquet or a workbook; or a folder or a quoted glob of such.

  orders=        order lines: customer, SKU, and if you have them order, time, quantity, status and parent SKU
  bundle_item=   the catalogue: bundle, item; not needed if the order lines have a parent SKU
  user_bundle=, user_item=   instead of orders=, who bought which bundles and which items
  items=, bundles=           titles
  user_column=   names a column, or none; so do bundle_column=, item_column=, order_column=, time_column=,
                 quantity_column=, status_column=, parent_column= and title_column=
                 For one table alone: orders.item_column=
  sales=[a,b]    the statuses or event types that are sales, if they are not the usual ones
  fees=[x]       more SKUs that are no products; usual_fees=false clears the usual ones, such as postage
  guests=[x]     more customer ids that stand for nobody; usual_guests=false clears 0, -1, guest and the like
  split=auto     time if the sales have one, and else random (7:1:2, by seed=0)
  valid_from=, test_from=    the cuts, such as 2026-10-01
  dates=dmy|mdy|ymd  timezone=Europe/Paris  encoding=cp1252  trim=true|false  match_catalogue=false
                 for files that are ambiguous without them

example:
  bundlerec import orders=orders.csv bundle_item=catalogue.csv items=products.csv out=data/shop
"""

import bundlerec
from bundlerec.cli.arguments import IDS, SWITCH, TEXT, WHOLE, Arguments, require
from bundlerec.cli.printing import print_data, print_support


def run(arguments: Arguments) -> None:
    from bundlerec.importing.request import COLUMN_SETTINGS, FORMS

    texts = [
        *FORMS,
        *COLUMN_SETTINGS,
        "out",
        "split",
        "valid_from",
        "test_from",
        "dates",
        "timezone",
        "encoding",
    ]
    settings = arguments.only(
        **dict.fromkeys(texts, TEXT),
        **dict.fromkeys(["sales", "fees", "guests"], IDS),
        **dict.fromkeys(["trim", "usual_fees", "usual_guests", "match_catalogue"], SWITCH),
        seed=WHOLE,
    )
    require(settings, "out")
    found = bundlerec.import_data(**settings)
    print_data(found)
    print_support(found)

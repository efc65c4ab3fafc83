"""From the tables read to `purchases`: a row for each sale or return of a bundle or of a lone item."""

from bundlerec.errors import UserError
from bundlerec.importing.catalogue import check_spelling
from bundlerec.importing.database import Database
from bundlerec.importing.ids import guest_ids
from bundlerec.importing.lines import make_lines
from bundlerec.importing.request import SALES_TABLES, ImportRequest

TABLES = """
    CREATE TABLE purchases (
        customer TEXT, sku TEXT, is_bundle BOOL, basket TEXT, sold_at BIGINT, quantity DOUBLE);
    CREATE TABLE parts (customer TEXT, bundle TEXT, item TEXT, basket TEXT, sold_at BIGINT);
    CREATE TABLE guest_lines (
        sku TEXT, parent TEXT, is_bundle BOOL, basket TEXT, sold_at BIGINT, quantity DOUBLE)
"""
# Some shops give a lone item itself as its parent.
NO_OWN_PARENT = (
    "UPDATE lines SET sku = coalesce(sku, parent), parent = NULL WHERE sku IS NULL OR parent = sku"
)
# `bundle_skus` has the time from which each is known to be a bundle. Other parents are those of variants.
LISTED_BUNDLES = """
    CREATE TABLE bundle_skus AS SELECT DISTINCT bundle_ AS sku, NULL::BIGINT AS since FROM bundle_item;
    UPDATE lines SET parent = NULL WHERE parent IS NOT NULL AND parent NOT IN (SELECT sku FROM bundle_skus)
"""
NAMED_BUNDLES = """
    CREATE TABLE bundle_skus AS SELECT parent AS sku, min(sold_at) AS since FROM lines
    WHERE parent IS NOT NULL GROUP BY 1
"""
FROM_ORDER_LINES = """
    INSERT INTO parts
        SELECT customer, parent, sku, basket, sold_at FROM lines WHERE parent IS NOT NULL AND quantity > 0;
    CREATE VIEW marked AS SELECT lines.*,
        parent IS NOT NULL OR (known.sku IS NOT NULL AND coalesce(sold_at >= since, true)) AS is_bundle
        FROM lines LEFT JOIN bundle_skus known ON lines.sku = known.sku;
    INSERT INTO purchases SELECT customer, sku, false, basket, sold_at, quantity FROM marked
        WHERE NOT is_bundle;
    INSERT INTO purchases SELECT customer, coalesce(parent, sku), true, basket, sold_at, sum(quantity)
        FROM marked WHERE is_bundle GROUP BY 1, 2, 4, 5, quantity > 0;
    SELECT (SELECT count(*) FROM lines) - count(*) FROM purchases
"""
# The cuts divide the sales of bundles or, in a shop with none, the orders. So a huge one counts once.
DATED_ORDERS = """SELECT sold_at, basket, customer FROM purchases WHERE quantity > 0
    UNION SELECT sold_at, basket, NULL FROM guest_lines"""


def gather_purchases(database: Database, request: ImportRequest) -> None:
    database.run(TABLES)
    has_catalogue, guests = "bundle_item" in database.roles, guest_ids(database, request)
    for table in (table for table in SALES_TABLES if table in database.roles):
        make_lines(database, table, request, guests)
        if table == "orders":
            database.run(f"{NO_OWN_PARENT}; {LISTED_BUNDLES if has_catalogue else NAMED_BUNDLES}")
            database.count("lines merged into one sale of a bundle", FROM_ORDER_LINES)
        else:
            columns = f"customer, sku, {table == 'user_bundle'}, basket, sold_at, quantity"
            database.run(f"INSERT INTO purchases SELECT {columns} FROM lines")
    database.run("DROP TABLE lines")
    if has_catalogue and request.match_catalogue:
        check_spelling(database)
    if database.plain_orders:
        database.run(f"CREATE VIEW dividing AS {DATED_ORDERS}")
        if not database.one("SELECT 1 FROM dividing LIMIT 1"):
            raise UserError(f"orders= has no sale. The counts: {database.counts}")
        return
    database.run("CREATE VIEW dividing AS FROM purchases WHERE is_bundle AND quantity > 0")
    if not database.one("SELECT 1 FROM dividing LIMIT 1"):
        sign = "is a bundle of bundle_item=" if has_catalogue else "has a parent SKU"
        cause = f": no line of orders= {sign}" if "orders" in database.roles else ""
        counts = ", ".join(f"{what} ({count:,})" for what, count in database.counts.items() if count)
        raise UserError(f"no customer bought a bundle{cause}. The counts: {counts or 'no rows'}")

"""From the tables read to `purchases`: a row for each sale or return of a bundle or of a lone item."""

from bundlerec.errors import UserError
from bundlerec.importing.database import Database
from bundlerec.importing.times import time_expression

# Accountants write a return as (1) or 1-, and some locales write 1,0 or a true minus sign.
SPELT_QUANTITY = (
    r"regexp_replace(translate(quantity_, ',' || chr(8722), '.-'), '^\((.*)\)$|^(.*)-$', '-\1\2')"
)
QUANTITY = f"coalesce(try_cast(coalesce(quantity_, '1') AS DOUBLE), try_cast({SPELT_QUANTITY} AS DOUBLE))"
TABLES = """
    CREATE TABLE purchases (
        customer TEXT, sku TEXT, is_bundle BOOL, basket TEXT, moment BIGINT, quantity DOUBLE);
    CREATE TABLE parts (customer TEXT, bundle TEXT, item TEXT, basket TEXT, moment BIGINT)
"""
FROM_ORDER_LINES = """
    -- Some shops give a lone item itself as its parent.
    UPDATE lines SET sku = coalesce(sku, parent), parent = NULL WHERE sku IS NULL OR parent = sku;
    CREATE TABLE bundle_skus AS SELECT DISTINCT parent AS sku FROM lines WHERE parent IS NOT NULL {catalogue};
    INSERT INTO parts
        SELECT customer, parent, sku, basket, moment FROM lines WHERE parent IS NOT NULL AND quantity > 0;
    INSERT INTO purchases SELECT customer, sku, false, basket, moment, quantity
        FROM lines ANTI JOIN bundle_skus USING (sku) WHERE parent IS NULL;
    INSERT INTO purchases SELECT customer, coalesce(parent, sku), true, basket, moment, sum(quantity)
        FROM lines WHERE parent IS NOT NULL OR sku IN (FROM bundle_skus) GROUP BY 1, 2, 4, 5, quantity > 0;
    SELECT (SELECT count(*) FROM lines) - count(*) FROM purchases
"""
FILL_FROM_ORDER = """
    UPDATE lines SET {0} = known.value FROM (
        SELECT basket, min({0}) AS value FROM lines
        WHERE basket IN (SELECT basket FROM lines WHERE {0} IS NULL)
        GROUP BY basket HAVING min({0}) = max({0})) known
    WHERE lines.{0} IS NULL AND lines.basket = known.basket
"""


def _make_lines(database: Database, table: str, dates: str | None) -> None:
    """The usable rows of one table of sales. A row takes a missing customer or time from its order."""
    roles, product = database.roles[table], "bundle_" if table == "user_bundle" else "item_"
    parent = "parent_" if "parent" in roles else "NULL::TEXT"
    database.run(
        f"""CREATE OR REPLACE TABLE lines AS SELECT * EXCLUDE (time_, quantity_),
            if(moment IS NULL, time_, NULL) AS bad_time,
            if(isfinite(quantity), NULL, quantity_) AS bad_quantity
        FROM (SELECT user_ AS customer, {product} AS sku, {parent} AS parent, order_ AS basket,
            time_, quantity_, {time_expression(database, table, dates)} AS moment, {QUANTITY} AS quantity
            FROM {table})"""
    )
    database.count("rows read", "SELECT count(*) FROM lines")
    database.count("blank rows", "DELETE FROM lines WHERE coalesce(customer, sku, parent, basket) IS NULL")
    database.count("rows with no product", "DELETE FROM lines WHERE sku IS NULL AND parent IS NULL")
    for role, advice in {
        "time": "write times as 2026-03-31 18:00:00",
        "quantity": "it must be a number",
    }.items():
        if unread := database.one(f"SELECT bad_{role} FROM lines WHERE bad_{role} IS NOT NULL LIMIT 1"):
            raise UserError(f"{table}: cannot read the {role} {unread[:60]!r}; {advice}")
    if "order" in roles:
        for column in ["customer", *["moment"] * ("time" in roles)]:
            database.run(FILL_FROM_ORDER.format(column))
    database.count("rows with no customer", "DELETE FROM lines WHERE customer IS NULL")
    database.count("rows of quantity zero", "DELETE FROM lines WHERE quantity = 0")


def gather_purchases(database: Database, dates: str | None) -> None:
    database.run(TABLES)
    if has_catalogue := "bundle_item" in database.roles:
        incomplete = "DELETE FROM bundle_item WHERE bundle_ IS NULL OR item_ IS NULL"
        database.count("catalogue rows with a blank cell", incomplete)
    if has_orders := "orders" in database.roles:
        _make_lines(database, "orders", dates)
        catalogue = "UNION SELECT bundle_ FROM bundle_item" if has_catalogue else ""
        database.count("lines merged into one sale of a bundle", FROM_ORDER_LINES.format(catalogue=catalogue))
    for table, is_bundle in {"user_bundle": True, "user_item": False}.items():
        if table in database.roles:
            _make_lines(database, table, dates)
            columns = f"customer, sku, {is_bundle}, basket, moment, quantity"
            database.run(f"INSERT INTO purchases SELECT {columns} FROM lines")
    database.run("DROP TABLE lines")
    if not database.one("SELECT count(*) FROM purchases WHERE is_bundle AND quantity > 0"):
        cause = ": no SKU of orders= is a bundle of bundle_item=, and no line has a parent SKU"
        raise UserError(f"no customer bought a bundle{cause if has_orders else ''}")

"""From one table of sales to `lines`, its usable rows. Every row that is left out is counted."""

import logging

from bundlerec.errors import UserError
from bundlerec.importing.absurd_dates import absurd_timestamps
from bundlerec.importing.database import Database, one_of
from bundlerec.importing.features import keep_descriptions
from bundlerec.importing.fees import leave_out_fees
from bundlerec.importing.request import FEATURES, ImportRequest
from bundlerec.importing.statuses import why_not_a_sale
from bundlerec.importing.times import with_timestamps
from bundlerec.importing.titles import make_item_titles

log = logging.getLogger(__name__)

# Accountants write a return as (1) or 1-, and some locales write 1,0 or a true minus sign.
SPELT_QUANTITY = (
    r"regexp_replace(translate(quantity_, ',' || chr(8722), '.-'), '^\((.*)\)$|^(.*)-$', '-\1\2')"
)
QUANTITY = f"coalesce(try_cast(coalesce(quantity_, '1') AS DOUBLE), try_cast({SPELT_QUANTITY} AS DOUBLE))"
FILL_FROM_ORDER = """
    UPDATE lines SET {0} = known.value FROM (
        SELECT basket, min({0}) AS value FROM lines
        WHERE basket IN (SELECT basket FROM lines WHERE {0} IS NULL)
        GROUP BY basket HAVING min({0}) = max({0})) known
    WHERE lines.{0} IS NULL AND lines.basket = known.basket
"""
# A line that several files have is kept from one: the file with most copies of it, and then the newest, whose
# status is the latest. With no order to show that they are one line, a click and a purchase are two.
DROP_OVERLAP = """
    CREATE OR REPLACE VIEW keyed AS SELECT rowid AS line, part, md5_number(concat_ws(chr(31), 'c' || customer,
        's' || sku, 'p' || parent, 'b' || basket, sold_at, quantity, if(basket IS NULL, not_sold, NULL)))
            AS key
        FROM lines WHERE hash(customer, sku, basket, sold_at) IN (
            SELECT hash(customer, sku, basket, sold_at) FROM lines GROUP BY 1 HAVING min(part) < max(part));
    DELETE FROM lines WHERE rowid IN (SELECT line FROM keyed JOIN (
        SELECT key, arg_max(part, (copies, coalesce(newest, 0), part)) AS kept
        FROM (SELECT key, part, count(*) AS copies FROM keyed GROUP BY ALL)
        JOIN (SELECT part, max(sold_at) AS newest FROM lines GROUP BY part) USING (part)
        GROUP BY key) USING (key) WHERE part <> kept)
"""
# A refund of its own, with a negative quantity, is a return: it undoes an earlier sale.
KEEP_RETURNS = """
    UPDATE lines SET not_sold = NULL WHERE quantity < 0
        AND regexp_matches(not_sold, '(?i)return|refund|credit')
    AND NOT EXISTS (FROM lines sold WHERE sold.basket = lines.basket AND sold.sku = lines.sku
        AND sold.quantity > 0 AND sold.not_sold IS NOT NULL)
"""


def _check_readable(database: Database, table: str) -> None:
    for role, advice in {
        "time": "write times as 2026-03-31 18:00:00",
        "quantity": "it must be a number",
    }.items():
        if unread := database.one(f"SELECT bad_{role} FROM lines WHERE bad_{role} IS NOT NULL LIMIT 1"):
            raise UserError(f"{table}: cannot read the {role} {unread[:60]!r}; {advice}")


def _leave_out_blank_products(database: Database, table: str, role: str) -> None:
    blank, total = database.row(
        "SELECT count(*) FILTER (sku IS NULL AND parent IS NULL), count(*) FROM lines"
    )
    said = f"{table}: the SKU ({database.roles[table][role]!r}) is blank in {blank:,} of {total:,} rows"
    if blank > total / 2:
        raise UserError(f"{said}. Fill it in, or name another column with {table}.{role}_column=")
    if blank:
        log.warning("%s, which are left out", said)
    database.count("rows with no product", "DELETE FROM lines WHERE sku IS NULL AND parent IS NULL")


def make_lines(database: Database, table: str, request: ImportRequest, guests: list[str]) -> None:
    """A row takes a missing customer or time from its order."""
    roles, product = database.roles[table], "bundle" if table == "user_bundle" else "item"
    others = ", ".join(f"{f'{r}_' if r in roles else 'NULL::TEXT'} AS {r}" for r in ("parent", *FEATURES))
    is_guest, not_sold = f"user_ IN {one_of(guests)}", why_not_a_sale(database, table, request)
    database.run(
        f"""CREATE OR REPLACE TABLE lines AS SELECT * EXCLUDE (time_, quantity_),
            if(sold_at IS NULL, time_, NULL) AS bad_time,
            if(isfinite(quantity), NULL, quantity_) AS bad_quantity
        FROM (SELECT if({is_guest}, NULL, user_) AS customer, if({is_guest}, user_, NULL) AS guest,
            {product}_ AS sku, order_ AS basket, {others}, part, time_, sold_at,
            quantity_, {QUANTITY} AS quantity, {not_sold} AS not_sold
            FROM {with_timestamps(database, table, request)});
        DROP TABLE {table}"""
    )
    database.count("rows read", "SELECT count(*) FROM lines")
    database.count(
        "blank rows", "DELETE FROM lines WHERE coalesce(customer, guest, sku, parent, basket) IS NULL"
    )
    for column, role in {"customer": "user", "sold_at": "time"}.items():
        if "order" in roles and role in roles:
            database.run(FILL_FROM_ORDER.format(column))
    if database.parts[table] > 1:
        database.count("rows that another file has too", DROP_OVERLAP)
    if database.statuses[table]:
        database.run(KEEP_RETURNS)
        database.leave_out("not sales", "not_sold", "not_sold IS NOT NULL")
    _leave_out_blank_products(database, table, product)
    _check_readable(database, table)
    day = "strftime(make_timestamp(sold_at), '%Y-%m-%d')"
    database.leave_out("absurd dates", day, absurd_timestamps(database, table))
    make_item_titles(database)
    if table != "user_bundle":
        leave_out_fees(database, request)
    keep_descriptions(database, table)
    database.run(
        f"""INSERT INTO guest_lines SELECT sku, parent, {table == "user_bundle"}, basket, sold_at, quantity
            FROM lines
        WHERE customer IS NULL AND quantity > 0 AND (basket IS NOT NULL OR sold_at IS NOT NULL)"""
    )
    database.leave_out("rows of guests", "guest", "customer IS NULL AND guest IS NOT NULL")
    database.count("rows with no customer", "DELETE FROM lines WHERE customer IS NULL")
    database.count("rows of quantity zero", "DELETE FROM lines WHERE quantity = 0")

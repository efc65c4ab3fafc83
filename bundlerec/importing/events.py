"""The orders, guests' too, as `Events`."""

from collections.abc import Mapping

import numpy as np
import scipy.sparse as sp

from bundlerec.data.csr import Csr
from bundlerec.data.events import NO_TIME, Events
from bundlerec.importing.database import Database
from bundlerec.importing.splitting import ORDER_NUMBER

# A line with no order is grouped with its customer's others of that time.
ORDER_LINES = """
    CREATE TABLE order_lines AS
    SELECT hash(customer, basket, if(basket IS NULL, sold_at, NULL), side) AS key, coalesce(u.row, -1)
        AS buyer, side,
        sold_at, if(sold_at IS NULL, {number}, NULL) AS sequence, is_bundle, coalesce(b.row, i.row)
            AS product, quantity::FLOAT AS quantity
    FROM (SELECT customer, sku, is_bundle, basket, sold_at, quantity, side FROM sided UNION ALL BY NAME
        FROM sided_guests)
    LEFT JOIN user_ids u ON customer = u.id
    LEFT JOIN bundle_ids b ON if(is_bundle, sku, NULL) = b.id LEFT JOIN item_ids i
        ON if(is_bundle, NULL, sku) = i.id;
    CREATE TABLE numbered_orders AS
    SELECT *, (row_number() OVER (ORDER BY side, sold_at, own, buyer, key) - 1)::INT AS number
    FROM (SELECT key, min(buyer) AS buyer, min(side) AS side, max(sold_at) AS sold_at,
        min(sequence) AS own FROM order_lines
        GROUP BY key)
"""


def side_guests(database: Database, side: str) -> None:
    """Makes `sided_guests`. A guest's line is of a bundle if it names one that the customers' sales know."""
    shared = "orders" in database.roles
    database.run(
        f"""CREATE TABLE sided_guests AS
        SELECT coalesce(whole.id, sku) AS sku, coalesce(whole.id, own.id) IS NOT NULL
            AS is_bundle, basket, sold_at, quantity,
            max(coalesce({side}, 2)) OVER (PARTITION BY basket, if(basket IS NULL, sold_at, NULL)) AS side
        FROM guest_lines LEFT JOIN bundle_ids whole ON parent = whole.id
        LEFT JOIN bundle_ids own ON if(guest_lines.is_bundle OR {shared}, sku, NULL) = own.id
        WHERE coalesce(whole.id, own.id, if(guest_lines.is_bundle, NULL, sku)) IS NOT NULL"""
    )


def events_of(database: Database, counts: Mapping[str, int]) -> tuple[Events, list[int]]:
    """Also how many orders there are by the end of each side. `counts` are those of items and bundles."""
    database.run(ORDER_LINES.format(number=ORDER_NUMBER))
    columns = f"buyer, coalesce(sold_at, ({NO_TIME})::BIGINT) AS sold_at, side"
    orders = database.run(f"SELECT {columns} FROM numbered_orders ORDER BY number").fetchnumpy()
    lines, quantities = [], []
    for kind in ("item", "bundle"):
        found = database.run(
            f"""SELECT number, product, quantity FROM order_lines JOIN numbered_orders USING (key)
            WHERE is_bundle = {kind == "bundle"}"""
        ).fetchnumpy()
        shape = len(orders["side"]), counts[kind]
        matrix = sp.coo_array(
            (found.pop("quantity"), (found.pop("number"), found.pop("product"))), shape
        ).tocsr()
        lines.append(Csr.from_scipy(matrix))
        quantities.append(matrix.data)
    ends = np.searchsorted(orders["side"], range(3), side="right").tolist()
    return Events(orders["buyer"], orders["sold_at"], lines[0], lines[1], *quantities), ends

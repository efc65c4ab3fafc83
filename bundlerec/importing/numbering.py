"""From `sided` to a `Dataset`. The ids of training come first, so later sales cannot renumber them."""

from functools import reduce
from operator import or_

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import HELD_OUT, KINDS, Dataset, Split
from bundlerec.data.interactions import Interactions
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError
from bundlerec.importing.database import Database
from bundlerec.importing.events import events_of, side_guests
from bundlerec.importing.features import features_of
from bundlerec.importing.times import as_text
from bundlerec.importing.titles import make_bundle_titles

# A sale counts half after this share of the time since the first sale.
HALF_LIFE_SHARE = 0.1
# The first and the last are taken at these quantiles, so that no one sale can move them far.
ENDS = [0.01, 0.99]
FIRST_SIDES = {
    "user": "SELECT customer AS id, side FROM sided",
    "bundle": "SELECT sku AS id, side FROM sided WHERE is_bundle UNION ALL SELECT bundle, 1 FROM contents",
    "item": """SELECT sku AS id, side FROM sided WHERE NOT is_bundle
        UNION ALL SELECT item, later::TINYINT FROM contents JOIN bundle_ids ON bundle = id
        UNION ALL SELECT item, 1 FROM latest_contents
        UNION ALL {guests}""",
}


def _vocabulary(database: Database, kind: str) -> Vocabulary:
    """Beside bundles, what only guests bought comes last. With none, so do products that never sold."""
    guests = f"SELECT sku, {'side' if database.plain_orders else 3} FROM sided_guests WHERE NOT is_bundle"
    if database.plain_orders and "items" in database.roles:
        guests += " UNION ALL SELECT item_, 3 FROM items WHERE item_ IS NOT NULL"
    database.run(
        f"""CREATE TABLE {kind}_ids AS SELECT *, (row_number() OVER (ORDER BY later, of_guests, id) -
            1)::INT AS row
        FROM (SELECT id, min(side) > 0 AS later, min(side) = 3 AS of_guests
            FROM ({FIRST_SIDES[kind].format(guests=guests)}) GROUP BY id)"""
    )
    titles = "" if kind == "user" else f"LEFT JOIN {kind}_titles USING (id)"
    query = f"SELECT id{', title' * bool(titles)} FROM {kind}_ids {titles} ORDER BY row"
    return Vocabulary.of_table(database.connection.sql(query).to_arrow_table())


def _recent_sales(database: Database, bundles: int, last_side: int) -> np.ndarray:
    """Each bundle's sales up to that side, weighted towards the latest and scaled to their own number."""
    sales = f"FROM sided WHERE is_bundle AND side <= {last_side}"
    first, last = database.one(f"SELECT quantile_disc(sold_at, {ENDS}) {sales}")
    # Whole numbers add up alike in any order.
    half_life = max(HALF_LIFE_SHARE * (last - first), 1)
    weight = f"(2 ** (30 + least(sold_at - {last}, 0) / {half_life}))::BIGINT"
    found = database.run(
        f"""SELECT row, sum(weight)::DOUBLE AS total, count(*) AS buyers FROM bundle_ids
        JOIN (SELECT sku AS id, max({weight}) AS weight {sales} GROUP BY sku, customer)
        USING (id) GROUP BY row"""
    ).fetchnumpy()
    totals = np.bincount(found["row"], found["total"], bundles)
    return (totals * (found["buyers"].sum() / totals.sum())).astype(np.float32)


def numbered_dataset(database: Database, split: Split, guests_side: str) -> Dataset:
    make_bundle_titles(database)
    ids = {kind: _vocabulary(database, kind) for kind in ("user", "bundle")}
    side_guests(database, guests_side)
    ids["item"] = _vocabulary(database, "item")

    def relation(pairs: str, row_kind: str, column_kind: str) -> Csr:
        found = database.run(
            f"""SELECT r.row AS rows, c.row AS columns FROM ({pairs}) pairs(a, b)
            JOIN {row_kind}_ids r ON a = r.id JOIN {column_kind}_ids c ON b = c.id"""
        ).fetchnumpy()
        return Csr.from_pairs(found["rows"], found["columns"], (len(ids[row_kind]), len(ids[column_kind])))

    bundles, items = (
        [
            relation(
                f"SELECT customer, sku FROM sided WHERE is_bundle = {kind == 'bundle'} AND side = {side}",
                "user",
                kind,
            )
            for side in range(3)
        ]
        for kind in ("bundle", "item")
    )
    if not (bundles[0].pairs or database.plain_orders):
        raise UserError("no sale of a bundle is left for training: there are too few, or all were returned")
    pairs = sum(reduce(or_, sides).pairs for sides in (bundles, items))
    database.count("repeat purchases", f"SELECT count(*) - {pairs} FROM purchases")
    known = [database.one(f"SELECT count(*) FROM {kind}_ids WHERE NOT later") for kind in KINDS]
    if not known[-1]:
        raise UserError("nothing that was sold in training is, or holds, a known item")
    times = [*HELD_OUT, "now"] if split.by == "time" and bundles[0].pairs else []
    has_catalogue = "bundle_item" in database.roles
    latest = database.one(
        "SELECT max(sold_at) FROM (SELECT sold_at FROM purchases UNION ALL SELECT sold_at FROM dividing)"
    )
    withdrawn = database.run("SELECT row FROM bundle_ids SEMI JOIN withdrawn USING (id) ORDER BY row")
    marked = withdrawn.fetchnumpy()["row"]
    events, orders = events_of(database, {kind: len(names) for kind, names in ids.items()})
    period = guests_side if split.by == "time" else "0"
    return Dataset(
        Interactions.build(bundles[0], items[0], relation("FROM contents", "bundle", "item")),
        dict(zip(HELD_OUT, bundles[1:], strict=True)),
        ids,
        split.model_copy(
            update={
                "catalogue": has_catalogue,
                "shared_skus": "orders" in database.roles,
                "last_sale": None if latest is None else as_text(latest),
                "known": known,
                "orders": orders,
                "rows": database.counts | {"distinct pairs kept": pairs},
            }
        ),
        dict(zip(HELD_OUT, items[1:], strict=True)),
        {as_of: _recent_sales(database, len(ids["bundle"]), side) for side, as_of in enumerate(times)},
        None
        if has_catalogue or database.plain_orders
        else relation("FROM latest_contents", "bundle", "item"),
        marked if len(marked) else None,
        events,
        {kind: found for kind in ("bundle", "item") if (found := features_of(database, kind, period))},
    )

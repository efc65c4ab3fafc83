"""From `sided` to a `Shop`. The ids of training come first, so later sales cannot renumber them."""

from functools import reduce
from operator import or_

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.data.shop import HELD_OUT, KINDS, Shop, Split
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError
from bundlerec.importing.database import Database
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
        UNION ALL SELECT item, 1 FROM latest_contents""",
}


def _vocabulary(database: Database, kind: str) -> Vocabulary:
    database.run(
        f"""CREATE TABLE {kind}_ids AS SELECT *, (row_number() OVER (ORDER BY later, id) - 1)::INT AS row
        FROM (SELECT id, min(side) > 0 AS later FROM ({FIRST_SIDES[kind]}) GROUP BY id)"""
    )
    titles = "" if kind == "user" else f"LEFT JOIN {kind}_titles USING (id)"
    query = f"SELECT id{', title' * bool(titles)} FROM {kind}_ids {titles} ORDER BY row"
    return Vocabulary.of_table(database.connection.sql(query).to_arrow_table())


def _recent_sales(database: Database, bundles: int, last_side: int) -> np.ndarray:
    """Each bundle's sales up to that side, weighted towards the latest and scaled to their own number."""
    sales = f"FROM sided WHERE is_bundle AND side <= {last_side}"
    first, last = database.one(f"SELECT quantile_disc(moment, {ENDS}) {sales}")
    # Whole numbers add up alike in any order.
    half_life = max(HALF_LIFE_SHARE * (last - first), 1)
    weight = f"(2 ** (30 + least(moment - {last}, 0) / {half_life}))::BIGINT"
    found = database.run(
        f"""SELECT row, sum(weight)::DOUBLE AS total, count(*) AS buyers FROM bundle_ids
        JOIN (SELECT sku AS id, max({weight}) AS weight {sales} GROUP BY sku, customer)
        USING (id) GROUP BY row"""
    ).fetchnumpy()
    totals = np.bincount(found["row"], found["total"], bundles)
    return (totals * (found["buyers"].sum() / totals.sum())).astype(np.float32)


def numbered_shop(database: Database, split: Split) -> Shop:
    make_bundle_titles(database)
    ids = {kind: _vocabulary(database, kind) for kind in KINDS}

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
    if not bundles[0].pairs:
        raise UserError("no sale of a bundle is left for training: there are too few, or all were returned")
    pairs = sum(reduce(or_, sides).pairs for sides in (bundles, items))
    database.count("repeat purchases", f"SELECT count(*) - {pairs} FROM purchases")
    known = [database.one(f"SELECT count(*) FROM {kind}_ids WHERE NOT later") for kind in KINDS]
    if not known[-1]:
        raise UserError("no bundle sold in training has a known item")
    moments = [*HELD_OUT, "now"] if split.by == "time" else []
    has_catalogue = "bundle_item" in database.roles
    latest = database.one("SELECT max(moment) FROM purchases")
    withdrawn = database.run("SELECT row FROM bundle_ids SEMI JOIN withdrawn USING (id) ORDER BY row")
    marked = withdrawn.fetchnumpy()["row"]
    return Shop(
        Relations.build(bundles[0], items[0], relation("FROM contents", "bundle", "item")),
        dict(zip(HELD_OUT, bundles[1:], strict=True)),
        ids,
        split.model_copy(
            update={
                "catalogue": has_catalogue,
                "shared_skus": "orders" in database.roles,
                "last_sale": None if latest is None else as_text(latest),
                "known": known,
                "rows": database.counts | {"distinct pairs kept": pairs},
            }
        ),
        dict(zip(HELD_OUT, items[1:], strict=True)),
        {moment: _recent_sales(database, len(ids["bundle"]), side) for side, moment in enumerate(moments)},
        None if has_catalogue else relation("FROM latest_contents", "bundle", "item"),
        marked if len(marked) else None,
    )

"""The tables `item_titles` and `bundle_titles`. Where a product has several titles, the commonest wins."""

from bundlerec.importing.database import Database

TITLED_ITEMS = 3


def _make(database: Database, kind: str, sources: list[str]) -> None:
    """`sources` select an id and a title, in falling order of trust."""
    rows = " UNION ALL ".join(
        f"SELECT *, {trust} AS trust FROM ({source}) source(id, title)"
        for trust, source in enumerate([*sources, "SELECT NULL::TEXT, NULL::TEXT"])
    )
    # Of titles that are as common, one with words is better than a mark such as "?".
    database.run(
        rf"""CREATE OR REPLACE TABLE {kind}_titles AS
        SELECT id, arg_min(title, (trust, -times, NOT regexp_matches(title, '\pL'), title)) AS title FROM (
            SELECT *, count(*) AS times FROM ({rows}) WHERE title IS NOT NULL GROUP BY ALL) GROUP BY id"""
    )


def make_item_titles(database: Database) -> None:
    """From `items=`, and else from the sales among the order lines."""
    sources = ["SELECT item_, title_ FROM items"] * ("items" in database.roles)
    _make(
        database,
        "item",
        sources + ["SELECT sku, title FROM lines"] * ("title" in database.roles.get("orders", ())),
    )


def make_bundle_titles(database: Database) -> None:
    """From `bundles=`, and else as for items. A bundle with no title is named by its items."""
    of_items = f"""SELECT bundle, array_to_string(min(title, {TITLED_ITEMS}), ' + ')
        || if(count(*) > {TITLED_ITEMS}, ' + ...', '') FROM contents JOIN item_titles ON item = id
            GROUP BY 1"""
    sources = ["SELECT bundle_, title_ FROM bundles"] * ("bundles" in database.roles)
    _make(database, "bundle", [*sources, "FROM item_titles", of_items])

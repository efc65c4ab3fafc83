"""The catalogue: one row for each item of a bundle, in the ids that the sales use."""

from bundlerec.data.dataset import check_bundle_size
from bundlerec.errors import UserError
from bundlerec.importing.database import Database
from bundlerec.importing.statuses import off_sale

# Fewer ids than this show nothing by not matching.
ENOUGH_ITEMS = 10
MATCHING_SHARE, NEAR_MISS_SHARE = 0.1, 0.05
# An id without what exports most often change: case, punctuation and leading zeros.
LOOSENED = r"regexp_replace(regexp_replace(lower(id), '(^|\D)0+(\d)', '\1\2', 'g'), '[^\pL\pN]', '', 'g')"
SPLIT_LISTS = r"""
    CREATE TABLE elsewhere AS {elsewhere};
    CREATE TABLE pieces AS SELECT line, bundle_, trim(piece, ' "''[]{{}}') AS id FROM (
        SELECT rowid AS line, bundle_, unnest(regexp_split_to_array(item_,
            if(regexp_matches(item_, '[,;|\n]|^\['), '[,;|\n]', '[ +/]'))) AS piece, item_
        FROM bundle_item WHERE regexp_matches(item_, '[,;|\n +/]|^\[') AND item_ NOT IN (FROM elsewhere));
    DELETE FROM pieces WHERE id = '';
    CREATE TABLE lists AS SELECT line FROM pieces JOIN bundle_item ON line = bundle_item.rowid
        GROUP BY line, item_
        HAVING bool_and(id IN (FROM elsewhere)) AND (count(*) > 1 OR item_ LIKE '[%')
        OR regexp_matches(item_, '^\[.*\]$')
        OR regexp_matches(item_, '[,;|\n]') AND (SELECT count(*) < 1.1 * count(DISTINCT bundle_)
            FROM bundle_item);
    DELETE FROM bundle_item WHERE rowid IN (FROM lists);
    INSERT INTO bundle_item (bundle_, item_) SELECT bundle_, id FROM pieces SEMI JOIN lists USING (line)
"""


def check_sizes(database: Database, pairs: str) -> None:
    sizes = f"SELECT bundle, count(DISTINCT item) AS size FROM ({pairs}) pairs(bundle, item) GROUP BY 1"
    bundle, *size = database.row(f"{sizes} ORDER BY size DESC LIMIT 1")
    check_bundle_size(f"the bundle {bundle!r}", sum(size))


def _split_lists(database: Database) -> None:
    """A cell is a list if it is no known id, and either its pieces are, or each bundle has one row."""
    if not database.one(r"SELECT 1 FROM bundle_item WHERE regexp_matches(item_, '[,;|\n +/]|^\[') LIMIT 1"):
        return
    columns = [(t, "item") for t, roles in database.roles.items() if "item" in roles and t != "bundle_item"]
    ids = (
        f"SELECT DISTINCT {r}_ FROM {t} WHERE {r}_ IS NOT NULL"
        for t, r in [*columns, ("bundle_item", "bundle")]
    )
    database.run(SPLIT_LISTS.format(elsewhere=" UNION ".join(ids)))
    check_sizes(database, "FROM bundle_item")


def tidy_catalogue(database: Database) -> None:
    """Also makes `withdrawn`, the bundles that the shop's tables mark as no longer sold."""
    database.run("CREATE TABLE withdrawn (id TEXT)")
    for table in database.roles.keys() & {"bundle_item", "bundles"}:
        # A status that differs between a bundle's rows is that of its items.
        marked = f"SELECT bundle_ FROM {table} GROUP BY 1 HAVING bool_and({off_sale(database, table)})"
        database.run(f"INSERT INTO withdrawn {marked}")
    if "bundle_item" in database.roles:
        incomplete = "DELETE FROM bundle_item WHERE bundle_ IS NULL OR item_ IS NULL"
        database.count("catalogue rows with a blank cell", incomplete)
        _split_lists(database)


def check_spelling(database: Database) -> None:
    """Refuse a catalogue that spells its ids in another way than the sales do."""
    database.run("CREATE TABLE sold AS SELECT DISTINCT sku AS id, is_bundle FROM purchases")
    for kind in ("item", "bundle"):
        listed = f"SELECT DISTINCT {kind}_ AS id FROM bundle_item"
        strays = "FROM sold WHERE id NOT IN (SELECT unnest([bundle_, item_]) FROM bundle_item)"
        apart = "orders" not in database.roles  # each kind then has its own ids
        sold = f"SELECT id FROM sold WHERE is_bundle = {kind == 'bundle'} OR {not apart}"
        strays = f"{sold} EXCEPT {listed}" if apart else strays
        matches, listed_count = database.row(
            f"SELECT count(*) FILTER (id IN ({sold})), count(*) FROM ({listed})"
        )
        near, example = database.row(
            f"""SELECT count(DISTINCT ours.id), min([ours.id, theirs.id])
            FROM (SELECT id, {LOOSENED} AS loose FROM ({listed} EXCEPT {sold})) ours
            JOIN (SELECT id, {LOOSENED} AS loose FROM ({strays})) theirs USING (loose)"""
        )
        if near > NEAR_MISS_SHARE * matches and (near > 2 or near > matches):
            raise UserError(
                f"{near:,} {kind}s of bundle_item= are spelt otherwise in the sales, such as {example[0]!r} "
                f"against {example[1]!r}. Ids are compared as text: export both in one form, with their "
                "leading zeros. If they are different products, say match_catalogue=false"
            )
        lone, example = database.row("SELECT count(*), min(id) FROM sold WHERE NOT is_bundle")
        fewer = min(lone, listed_count)
        if kind == "item" and fewer >= ENOUGH_ITEMS and matches < MATCHING_SHARE * fewer:
            raise UserError(
                f"only {matches:,} of the {listed_count:,} items of bundle_item=, such as "
                f"{database.one('SELECT min(item_) FROM bundle_item')!r}, match an item sold, such as "
                f"{example!r}. Export both with the same kind of id, or name the columns that hold "
                f"it. If the "
                "bundles' items are never sold alone, say match_catalogue=false"
            )


def check_sold_bundles(database: Database) -> None:
    sold = "FROM (SELECT DISTINCT sku AS bundle FROM purchases WHERE is_bundle)"
    database.count(
        "bundles sold whose items are unknown", f"SELECT count(*) {sold} ANTI JOIN contents USING (bundle)"
    )
    if (example := database.one(f"{sold} LIMIT 1")) and not database.one(
        f"{sold} SEMI JOIN contents USING (bundle) LIMIT 1"
    ):
        raise UserError(f"no bundle sold, such as {example!r}, is in bundle_item=; ids are compared as text")

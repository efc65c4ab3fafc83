"""Ids and bundles that are past a limit, damaged or ambiguous."""

from bundlerec.data.shop import check_bundle_size
from bundlerec.data.vocabulary import MAX_ID_LENGTH
from bundlerec.errors import UserError
from bundlerec.importing.database import Database

PRODUCTS = ("bundle", "item", "parent")
ID_ROLES = ("user", *PRODUCTS, "order")
ROUNDED = r"contains(id, 'E+') AND regexp_full_match(id, '\d[.,]\d+E\+\d\d')"


def _ids(database: Database, roles: tuple[str, ...]) -> str:
    columns = ((table, role) for table, found in database.roles.items() for role in roles if role in found)
    return " UNION ALL ".join(f"SELECT {role}_ AS id FROM {table}" for table, role in columns)


def check_rounded_ids(database: Database) -> None:
    if rounded := database.one(f"FROM ({_ids(database, ID_ROLES)}) WHERE {ROUNDED} LIMIT 1"):
        raise UserError(
            f"the id {rounded!r} is a long number that a spreadsheet has rounded, so different ids may look "
            "alike. Export that column as text"
        )


def within_limit(cell: str, role: str) -> str:
    """SQL that stops the reading at the first id that is too long."""
    message = f"'a {role} id has ' || length({cell}) || ' characters, and the limit is {MAX_ID_LENGTH}'"
    return f"if(length({cell}) > {MAX_ID_LENGTH}, error({message}), {cell})"


def tidied(cell: str) -> str:
    """SQL for an id without padding (spaces, tabs, NUL), and with its accents encoded in one way."""
    return f"nfc_normalize(trim({cell}, ' ' || chr(9) || chr(160) || chr(0)))"


def check_lookalikes(database: Database) -> None:
    for ids in (_ids(database, ("user",)), _ids(database, PRODUCTS)):
        forms = f"SELECT [min(id), max(id)] FROM (SELECT DISTINCT id FROM ({ids}))"
        if alike := database.one(f"{forms} GROUP BY {tidied('id')} HAVING count(*) > 1 LIMIT 1"):
            raise UserError(
                f"the ids {alike[0]!a} and {alike[1]!a} differ only in spaces, or in how accents are "
                "encoded: say trim=true if they are one, or trim=false if they are two"
            )


def check_sizes(database: Database, pairs: str) -> None:
    sizes = f"SELECT bundle, count(DISTINCT item) AS size FROM ({pairs}) pairs(bundle, item) GROUP BY 1"
    bundle, *size = database.row(f"{sizes} ORDER BY size DESC LIMIT 1")
    check_bundle_size(f"the bundle {bundle!r}", sum(size))


def check_sold_bundles(database: Database) -> None:
    sold = "FROM (SELECT DISTINCT sku AS bundle FROM purchases WHERE is_bundle)"
    database.count(
        "bundles sold whose items are unknown", f"SELECT count(*) {sold} ANTI JOIN contents USING (bundle)"
    )
    if (example := database.one(f"{sold} LIMIT 1")) and not database.one(
        f"{sold} SEMI JOIN contents USING (bundle) LIMIT 1"
    ):
        raise UserError(f"no bundle sold, such as {example!r}, is in bundle_item=; ids are compared as text")

"""Exports that give an order's or a bundle's fields on its first row only."""

from collections.abc import Collection

from bundlerec.importing.database import Database

# Where an id is repeated on the next row more often than this, each row has its own, and a blank means none.
REPEATED_SHARE = 0.05


def fill_down(database: Database, table: str, roles: Collection[str], part: int) -> None:
    """A row that has a product and none of those fields takes them from the row that opened its group."""
    if table == "bundle_item":
        fields, product = ["bundle"], "item"
    elif "order" in roles or ("user" in roles and "time" in roles):
        fields = [role for role in ("order", "time", "user") if role in roles]
        product = "bundle" if table == "user_bundle" else "item"
    else:
        return
    opens = f"coalesce({', '.join(f'{role}_' for role in fields)}) IS NOT NULL"
    continues = f"part = {part} AND NOT {opens} AND {product}_ IS NOT NULL"
    if not database.one(f"SELECT 1 FROM {table} WHERE {continues} LIMIT 1"):
        return
    heads = f"SELECT rowid AS line, * FROM {table} WHERE part = {part} AND {opens}"
    # A table of products may have a bundle on some rows, in any order, so there any repeat counts.
    group = ", ".join(f"{role}_" for role in fields)
    repeated = (
        f"lag(line) OVER (PARTITION BY {group} ORDER BY line) {'>= 0' if len(fields) == 1 else '= line - 1'}"
    )
    if (
        database.one(f"SELECT avg(coalesce(r, false)::INT) FROM (SELECT {repeated} AS r FROM ({heads}))") or 0
    ) > REPEATED_SHARE:
        return
    database.run(
        f"""UPDATE {table} SET {", ".join(f"{role}_ = found.{role}_" for role in fields)} FROM (
            SELECT blank.line, {", ".join(f"head.{role}_" for role in fields)}
            FROM (SELECT rowid AS line FROM {table} WHERE {continues}) blank
            ASOF JOIN ({heads}) head ON blank.line > head.line) found
        WHERE {table}.rowid = found.line"""
    )

"""Columns that say whether a row is a sale or a bundle is on sale, and what their values mean."""

import re

from bundlerec.errors import UserError
from bundlerec.importing import names
from bundlerec.importing.columns import Columns, mostly
from bundlerec.importing.database import Database, Status, literal, one_of
from bundlerec.importing.names import Name, parse
from bundlerec.importing.request import SALES_TABLES, WITH_STATUS, ImportRequest
from bundlerec.importing.words import vocabulary, words

# An order that was placed and stands is a sale, whether or not it is paid or shipped yet.
SOLD = vocabulary(
    "purchase purchased purchases buy bought sale sales sold order ordered transaction invoice invoiced paid "
    "complete completed success successful succeeded ok done closed finished fulfilled shipped delivered "
    "dispatched despatched sent transit collected pickup picked packed processing processed "
    "confirmed accepted "
    "approved authorized authorised captured settled charged billed placed created new open pending awaiting "
    "hold holded unshipped unfulfilled unpaid received ready shipping shipment delivery backordered preorder "
    "posted locked progress"
)
UNDONE = vocabulary(
    "cancel cancelled canceled cancellation void voided refund refunded refunds return returned returns "
    "chargeback reversed"
)
NOT_SOLD = (
    *UNDONE,
    *vocabulary(
        "failed failure fail declined denied rejected expired abandoned draft quote quotation trash deleted "
        "fraud fraudulent error unavailable unfulfillable restocked credit test aborted incomplete "
        "click clicked clicks view viewed views pageview pv impression impressions visit browse search "
        "searched cart basket wishlist wish fav favorite favourite like liked share rating rate remove begin "
        "start started initiate"
    ),
)
NEUTRAL = vocabulary(
    "wc payment on in for to by from of out up add added page product item detail buyer customer"
)
NEGATIONS = vocabulary("not no non never un")
KNOWN = frozenset((*SOLD, *NOT_SOLD, *NEUTRAL, "partial", "partially", "checkout"))
FALSE = r"(?i)0*\.?0*|f|false|n|no|none|null|nan|nat|n/?a|\\n|-+|(0000|0001|1899|1900|1970|9999)[-/]?\d\d.*"
TRUE = r"(?i)1(\.0*)?|t|true|y|yes"
OFF_SALE = vocabulary(
    "withdrawn discontinued archived inactive retired disabled deleted unpublished draft obsolete"
)

STATUS_WORDS = vocabulary("status statut estado stato")
EVENT_WORDS = vocabulary("event action behavior behaviour interaction activity")
OF_THE_SALE = (
    *(*names.ORDERS, *names.DETAILS),
    *vocabulary("item financial payment purchase current post txn"),
)
OF_THE_PARCEL = vocabulary("fulfillment fulfilment shipping shipment ship delivery")
OF_SOMETHING_ELSE = (
    *(*names.BUYERS, *names.OTHER_BUYERS),
    *vocabulary(
        "subscription email newsletter marketing review stock tax marital loyalty source medium channel"
    ),
    *vocabulary("condition category tag tags price note notes comment referrer campaign method touch"),
)
MAX_VALUES = 500


def is_sale(value: str) -> bool | None:
    """What a status or an event type says. None if it is not understood."""
    said = set(words(value, KNOWN))
    if not said or said & set(NEGATIONS):
        return None
    if said & {"partial", "partially", "partly"}:  # the rest of the order stands
        return True
    if said & set(NOT_SOLD):
        # "Refund denied" and "credit card" are not what their one word says.
        undone = bool(said & set(UNDONE))
        in_doubt = (undone and said & {"denied", "rejected", "declined", "failed"}) or "card" in said
        return None if in_doubt else False
    return True if said & set(SOLD) and said <= KNOWN else None


def _kind_for_sales(name: Name, cells: list[str]) -> str | None:
    marks = (
        *names.CLOCK_WORDS,
        *names.DAY_WORDS,
        *OF_THE_SALE,
        *names.ZONE_WORDS,
        "is",
        "was",
        "flag",
        "reason",
    )
    if name.has(*UNDONE, "deleted", "failed") and name.only(*UNDONE, "deleted", "failed", *marks):
        amounts = any(re.fullmatch(r"-?\d{1,7}[.,]\d\d", cell) for cell in cells)  # may be of a part
        return None if amounts else "undone"
    if name.has("purchase", "purchased", "bought") and name.only(
        "is", "was", "purchase", "purchased", "bought"
    ):
        return "done" if mostly(re.compile(f"{TRUE}|{FALSE.removeprefix('(?i)')}").fullmatch, cells) else None
    if name.has(*OF_SOMETHING_ELSE) and not name.has(*EVENT_WORDS):
        return None
    kinds = ("type", "name", "kind", "code", "id")
    if name.has(*STATUS_WORDS, "state") and name.only(*STATUS_WORDS, "state", *OF_THE_SALE, *kinds):
        is_address = name.has("state") and (len(name.words) == 1 or name.has("billing", "bill"))
        if not is_address:
            return "status"
    if name.has(*EVENT_WORDS) and name.only(*EVENT_WORDS, *kinds[:-1], *names.BUYERS):
        return "status"
    if name.has(*STATUS_WORDS) and name.has(*OF_THE_PARCEL, *UNDONE):
        return "parcel"
    understood = mostly(lambda cell: is_sale(cell) is not None and set(words(cell, KNOWN)) <= KNOWN, cells)
    if understood or (name.words and name.words[-1].endswith("status")):
        return "perhaps" if understood or len(name.words) > 1 else "status"
    return None


def _kind_for_catalogue(name: Name) -> str | None:
    subjects = (*names.BUNDLES, "product", "is")
    if name.has("active", "enabled", "published") and name.only("active", "enabled", "published", *subjects):
        return "done"
    if name.has(*OFF_SALE) and name.only(*OFF_SALE, *subjects):
        return "undone"
    return "status" if name.has(*STATUS_WORDS) and name.only(*STATUS_WORDS, *subjects) else None


def find_status_columns(columns: Columns) -> dict[int, Status]:
    """By their indices. One that the user has named is the only one, but for marks of cancellation."""
    if columns.table not in WITH_STATUS or "status" in columns.absent:
        return {}
    found, named = {}, columns.indices.get("status", ())
    for index in [*named, *columns.free()]:
        name, cells = parse(columns.header[index]), list(columns.cells(index))
        kind = _kind_for_sales(name, cells) if columns.table in SALES_TABLES else _kind_for_catalogue(name)
        if kind in ("done", "undone") or (index in named or (kind and not named)):
            kind = "status" if index in named and kind not in ("done", "undone") else kind
            found[index] = Status(columns.header[index].strip(), kind)  # type: ignore[arg-type]
    return found


def _flag(column: str, status: Status) -> str:
    """SQL for whether a column of marks rules its row out."""
    return f"{'NOT ' * (status.kind == 'undone')}regexp_full_match({column}, {literal(FALSE)})"


def off_sale(database: Database, table: str) -> str:
    """SQL for whether a row of the catalogue or of `bundles=` marks its bundle as no longer sold."""
    tests = [
        f"lower({column}_) IN {one_of(OFF_SALE)}" if status.kind == "status" else _flag(f"{column}_", status)
        for column, status in database.statuses[table].items()
    ]
    return " OR ".join(tests) or "false"


def _spread_over_orders(database: Database, table: str) -> None:
    """Many exports give an order's status on one of its lines. A line's own status stays its own."""
    facts = {}
    for column, status in database.statuses[table].items():
        partly_blank = database.one(f"SELECT count({column}_) BETWEEN 1 AND count(*) - 1 FROM {table}")
        if partly_blank and not parse(status.name).has("item", *names.LINES):
            facts[column] = database.row(
                f"""SELECT max(given) = 1, min(given) = 1, bool_and(given = 0 OR opens) FROM (
                    SELECT count({column}_) AS given, arg_min_null({column}_, rowid) IS NOT NULL AS opens
                    FROM {table} WHERE order_ IS NOT NULL GROUP BY part, order_)"""
            )
    has_head_rows = any(once and always for once, always, _ in facts.values())
    for column, (once, _, opens) in facts.items():
        if (once and (opens or has_head_rows)) or parse(database.statuses[table][column].name).has("order"):
            database.run(
                f"""UPDATE {table} SET {column}_ = known.value FROM (
                    SELECT part, order_, min({column}_) AS value FROM {table} GROUP BY ALL) known
                WHERE {column}_ IS NULL AND {table}.part = known.part AND {table}.order_ = known.order_"""
            )


def _values_left_out(table: str, status: Status, values: list[str], sales: list[str]) -> list[str]:
    listed = {value.strip().casefold() for value in sales}
    if listed & {value.casefold() for value in values}:
        return [value for value in values if value.casefold() not in listed]
    meanings = {value: is_sale(value) for value in values}
    left_out = [value for value, meaning in meanings.items() if meaning is False]
    if status.kind == "parcel":
        return [value for value in left_out if set(words(value, KNOWN)) & set(UNDONE)]
    if status.kind == "perhaps" and not (left_out and True in meanings.values()):
        return []
    if unknown := [value for value, meaning in meanings.items() if meaning is None]:
        understood = [value for value, meaning in meanings.items() if meaning]
        raise UserError(
            f"{table}: {status.name!r} is sometimes {', '.join(repr(value[:40]) for value in unknown[:10])}, "
            "which may or may not be a sale. List every value that is one, as in "
            f'"sales={[*understood[:20], unknown[0][:40]]}", or say {table}.status_column=none'
        )
    return left_out


def why_not_a_sale(database: Database, table: str, request: ImportRequest) -> str:
    """SQL for the reason that a row is no sale, such as "Status is voided". It is NULL for a sale."""
    if "order" in database.roles[table]:
        _spread_over_orders(database, table)
    cases = []
    for column, status in sorted(
        database.statuses[table].items(), key=lambda pair: pair[1].kind.endswith("done")
    ):
        cell = f"{column}_"
        if status.kind in ("done", "undone"):
            said = f"{status.name} is {'set' if status.kind == 'undone' else 'false'}"
            cases.append(f"WHEN {_flag(cell, status)} THEN {literal(said)}")
            continue
        distinct = (
            f"SELECT DISTINCT {cell} FROM {table} WHERE {cell} IS NOT NULL ORDER BY 1 LIMIT {MAX_VALUES + 1}"
        )
        values = [
            value for (value,) in database.rows(distinct) if not re.fullmatch(r"(?i)null|nan|\\n", value)
        ]
        if len(values) > MAX_VALUES and status.kind == "status":
            raise UserError(
                f"{table}: {status.name!r} has over {MAX_VALUES} values, too many for a status. "
                f"Name the right column, or none, with {table}.status_column="
            )
        if left_out := _values_left_out(table, status, values, request.sales):
            cases.append(f"WHEN {cell} IN {one_of(left_out)} THEN {literal(status.name + ' is ')} || {cell}")
    return f"CASE {' '.join(cases)} END" if cases else "NULL::TEXT"

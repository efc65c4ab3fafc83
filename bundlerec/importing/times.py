"""Dates as people spell them, as microseconds since 1970 in UTC."""

import re
from datetime import UTC, datetime, timedelta

from bundlerec.errors import UserError
from bundlerec.importing.database import Database, literal
from bundlerec.importing.request import ImportRequest
from bundlerec.importing.zones import CLOCK_AND_ZONE, resolve_zone

SECOND = 10**6
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SPREADSHEET_DAY_OF_1970 = 25_569
CLOCKS = (
    "",
    " %H:%M",
    " %H:%M:%S",
    " %H:%M:%S.%f",
    " %I:%M %p",
    " %I:%M%p",
    ", %H:%M",
    " %I:%M:%S %p",
    ", %H:%M:%S",
    ", %I:%M:%S %p",
)
# In each, Y is a year of two digits or of four.
NAMED_MONTHS = (
    "%d %b Y",
    "%d %B Y",
    "%d-%b-Y",
    "%b %d, Y",
    "%B %d, Y",
    "%b %d Y",
    "%A, %B %d, Y",
    "%a, %d %b Y",
    "%a %b %d Y",
    "%B %d Y",
)
NUMBERED = {
    "dmy": ("%d/%m/Y", "%d-%m-Y", "%d.%m.Y"),
    "mdy": ("%m/%d/Y", "%m-%d-Y", "%d.%m.Y"),
    "ymd": ("Y/%m/%d", "Y-%m-%d", "Y.%m.%d"),
}
THREE_NUMBERS = r"'^(\d{1,2})([/.-])(\d{1,2})[/.-](\d+)'"
# How tools write a date that they do not have. It is read as the start of 1970, which no shop's sales fit.
NO_DATE = r"'0+(\.0*)?|-1|9{8}|0+[-/.]0+[-/.]0+( [0:]+)?'"
# The bounds and the reading of each kind of number. Any other is Unix time in seconds.
NUMBERS = {
    (1e17, 1e19): "(n / 1000)::BIGINT",
    (1e14, 1e17): "n::BIGINT",
    (19e12, 22e12): "epoch_us(try_strptime(n::BIGINT::TEXT, '%Y%m%d%H%M%S'))",
    (19e10, 22e10): "epoch_us(try_strptime(n::BIGINT::TEXT, '%Y%m%d%H%M'))",
    (1e11, 1e14): "(n * 1000)::BIGINT",
    (19e6, 1e8): "epoch_us(try_strptime(n::BIGINT::TEXT, '%Y%m%d'))",
}
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_LIKE = re.compile(
    rf"(?i)\b(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}(?![\d.-])|\d\d?[- ]?{MONTH}[-, ]*\d\d|{MONTH} "
    rf"\d\d?,? \d\d)|\d\d年"
)


def as_text(microseconds: int) -> str:
    return (EPOCH + timedelta(microseconds=microseconds)).isoformat().removesuffix("+00:00")


def from_text(setting: str, text: str) -> int:
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(f"{setting}={text}: write a date as 2026-03-31, or 2026-03-31T18:00") from None
    return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


def looks_like_clock(cell: str) -> bool:
    return bool(re.match(r"\d\d?:\d\d", cell)) and not DATE_LIKE.search(cell)


def looks_like_date(cell: str) -> bool:
    """Text in any form of date, or a number that is one in living memory."""
    if not (number := re.fullmatch(r"(\d+)(\.\d*)?", cell)):
        return bool(DATE_LIKE.search(cell))
    digits = number[1]
    unix = len(digits) in (10, 13, 16, 19) and digits[0] == "1"
    serial = len(digits) == 5 and 36_526 <= int(digits) < 51_000  # a spreadsheet's days, from the year 2000
    day_and_month = "(0[1-9]|1[0-2])[0-3][0-9]"
    packed = rf"(19|20)?\d\d{day_and_month}(\d{{4}}|\d{{6}})?|[0-3]\d[0-3]\d(19|20)\d\d"
    return unix or serial or bool(re.fullmatch(packed, digits))


def _day_order(database: Database, table: str) -> str:
    """Which of `NUMBERED` the dates of `spelt` are in."""
    first, second, third, firsts, thirds, example, slashed = database.row(
        f"""SELECT max(a), max(b), max(c), count(DISTINCT a), count(DISTINCT c), min(local),
            min(local) FILTER (a <> b AND mark <> '.')
        FROM (SELECT local, d.a::INT a, d.mark, d.b::INT b, try_cast(d.c AS INT) c FROM (
            SELECT local, regexp_extract(local, {THREE_NUMBERS}, ['a', 'mark', 'b', 'c']) d FROM spelt
            WHERE regexp_matches(local, {THREE_NUMBERS}) AND NOT regexp_full_match(local, {NO_DATE})))"""
    )
    # With a short year, 25/01/02 may be in 2025 or in 2002. Sales have many days and few years.
    if example and third < 100 and second <= 12 and (third <= 31 or firsts < thirds):
        if first > 31 or (thirds >= 3 * firsts and thirds > 4):
            return "ymd"
        if firsts < 2 * thirds and first > 12:
            raise UserError(
                f"{table}: in {example!r} the year could be first or last. Say dates=ymd or dates=dmy"
            )
    if slashed and first <= 12 and second <= 12:
        raise UserError(
            f"{table}: in {slashed!r} the day could be first or second. Say dates=dmy or dates=mdy"
        )
    if slashed and first > 12 and second > 12:
        raise UserError(f"{table}: some dates have the day first and some the month. Export them in one form")
    return "dmy" if example and first > 12 else "mdy"


def _unpack_digits(database: Database) -> None:
    """Dates such as 250102 and 02012025 get their slashes, if nearly all the numbers are such."""
    pair = "(0[1-9]|[12][0-9]|3[01])"
    for width, form in {6: rf"(\d\d){pair}(\d\d)", 8: rf"{pair}{pair}((?:19|20)\d\d)"}.items():
        padded = f"if(strlen(text) = {width - 1}, '0' || text, text)"
        share, months = database.row(
            f"""SELECT avg(regexp_full_match({padded}, '{form}')::INT),
                avg(regexp_full_match(text, '(19|20)\\d\\d(0[1-9]|1[0-2])(\\d\\d)?|[34]\\d{{4}}')::INT)
                    FROM spelt"""
        )
        if (share or 0) > 0.9 and months < 0.9:
            slashed = rf"regexp_replace({padded}, '^{form}$', '\1/\2/\3')"
            database.run(
                f"UPDATE spelt SET local = {slashed}, n = NULL WHERE regexp_full_match({padded}, '{form}')"
            )


def _number(database: Database) -> str:
    """SQL for the number `n`. Each is read by its own size, so one odd value changes no other."""
    usual = database.one("SELECT median(n) FROM spelt") or 0
    cases = [f"WHEN n >= {low} AND n < {high} THEN {reading}" for (low, high), reading in NUMBERS.items()]
    if SPREADSHEET_DAY_OF_1970 <= usual < 80_000:
        cases.append(f"WHEN n < 3e6 THEN round((n - {SPREADSHEET_DAY_OF_1970}) * 86400)::BIGINT * {SECOND}")
    return f"CASE {' '.join(cases)} ELSE try_cast(n * {SECOND} AS BIGINT) END"


def _read_spellings(database: Database, table: str, request: ImportRequest) -> None:
    """Gives each text of `spelt` its `sold_at`."""
    _unpack_digits(database)
    zones = {zone for (zone,) in database.rows("SELECT DISTINCT zone FROM spelt LIMIT 1000")}
    database.run("CREATE OR REPLACE TABLE zones (zone TEXT, name TEXT, ahead BIGINT)")
    for zone in sorted(zones):
        if found := resolve_zone(zone, zones, request.timezone):
            database.run("INSERT INTO zones VALUES (?, ?, ?)", [zone, *found])
    days = [*NUMBERED[request.dates or _day_order(database, table)], *NAMED_MONTHS]
    days = [
        *(day.replace("Y", year) for day in days for year in ("%y", "%Y")),
        *(d.replace("Y", "%Y") for d in NUMBERED["ymd"]),
    ]
    formats = ", ".join(literal(day + clock) for day in days for clock in CLOCKS)
    iso = r"if(regexp_matches(local, '^\d{4}[-/][^M]*\d$'), try_cast(local AS TIMESTAMP), NULL)"
    database.run(
        f"""CREATE OR REPLACE TABLE spelt AS SELECT text, CASE
            WHEN regexp_full_match(text, {NO_DATE}) THEN 0 WHEN n IS NOT NULL THEN {_number(database)}
            WHEN name = 'UTC' THEN epoch_us(clock) - ahead * {SECOND} ELSE epoch_us(timezone(name, clock))
            END AS sold_at
        FROM (SELECT *, if(n IS NULL, coalesce({iso}, try_strptime(local, [{formats}])), NULL) AS clock
            FROM spelt)
        LEFT JOIN zones USING (zone)"""
    )


def with_timestamps(database: Database, table: str, request: ImportRequest) -> str:
    """SQL for the table's rows, with their `time_` as `sold_at`. That is NULL for what cannot be read."""
    # The usual forms are read in place. Any other is worked out once for each spelling.
    quick = f"""CASE WHEN strlen(time_) IN (10, 19) AND time_ LIKE '____-__-%' AND {request.timezone is None}
            AND (strlen(time_) = 10 OR time_ LIKE '%:__:__') THEN epoch_us(try_cast(time_ AS TIMESTAMP))
        WHEN strlen(time_) = 10 AND time_ LIKE '1%' THEN try_cast(time_ AS BIGINT) * {SECOND} END"""
    spellings = database.one(
        f"""CREATE OR REPLACE TABLE spelt AS
        SELECT text, try_cast(text AS DOUBLE) AS n, if(d.local = '', text, d.local) AS local, d.zone FROM (
            SELECT text, regexp_extract(text, {literal(CLOCK_AND_ZONE)}, ['local', 'zone']) AS d
            FROM (SELECT DISTINCT time_ AS text FROM {table} WHERE time_ IS NOT NULL AND {quick} IS NULL))"""
    )
    if not spellings:
        return f"(SELECT *, {quick} AS sold_at FROM {table})"
    _read_spellings(database, table, request)
    return (
        f"(SELECT {table}.*, coalesce(sold_at, {quick}) AS sold_at FROM {table} LEFT JOIN spelt ON "
        f"time_ = text)"
    )

"""Dates as people spell them, as microseconds since 1970 in UTC."""

from datetime import UTC, datetime, timedelta

from bundlerec.errors import UserError
from bundlerec.importing.database import Database, literal

SECOND, DAY = 10**6, 86_400 * 10**6
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
SPREADSHEET_DAY_OF_1970 = 25_569
CLOCKS = (
    "",
    " %H:%M",
    " %H:%M:%S",
    " %H:%M:%S.%f",
    " %I:%M %p",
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
)
NUMBERED = {"dmy": ("%d/%m/Y", "%d-%m-Y", "%d.%m.Y"), "mdy": ("%m/%d/Y", "%m-%d-Y", "%d.%m.Y")}
TWO_NUMBERS = r"'^(\d{1,2})[/-](\d{1,2})[/-]'"


def as_text(microseconds: int) -> str:
    return (EPOCH + timedelta(microseconds=microseconds)).isoformat().removesuffix("+00:00")


def from_text(setting: str, text: str) -> int:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(f"{setting}={text}: write a date as 2026-03-31, or 2026-03-31T18:00") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


def _numbers(low: float, high: float) -> str:
    """A column of numbers is in the one unit that puts it in living memory."""
    if low >= 19_000_101 and high <= 21_001_231:
        return "epoch_us(try_strptime(time_, '%Y%m%d'))"
    if low >= 19_000_101e6 and high <= 21_001_231e6:
        return "epoch_us(try_strptime(time_, '%Y%m%d%H%M%S'))"
    if low >= SPREADSHEET_DAY_OF_1970 and high < 80_000:
        return f"round((time_::DOUBLE - {SPREADSHEET_DAY_OF_1970}) * 86400)::BIGINT * {SECOND}"
    unit = next((unit for limit, unit in {1e11: 1e6, 1e14: 1e3, 1e17: 1.0}.items() if high < limit), 1e-3)
    return f"try_cast(time_::DOUBLE * {unit} AS BIGINT)"


def _plausible(moment: str) -> str:
    """Years such as 0024 and 9999 are misreadings or placeholders."""
    low, high = (from_text("", f"{year}-01-01") for year in (1900, 2200))
    return f"nullif(nullif(least(greatest({moment}, {low}), {high}), {low}), {high})"


def _day_order(database: Database, table: str) -> str:
    first, second, example = database.row(
        f"""SELECT max(a), max(b), min(time_) FILTER (a <> b) FROM (
            SELECT time_, regexp_extract(time_, {TWO_NUMBERS}, 1)::INT a,
                regexp_extract(time_, {TWO_NUMBERS}, 2)::INT b
            FROM {table} WHERE regexp_matches(time_, {TWO_NUMBERS}))"""
    )
    if example and first <= 12 and second <= 12:
        raise UserError(
            f"{table}: in {example!r} the day could be first or second. Say dates=dmy or dates=mdy"
        )
    if example and first > 12 and second > 12:
        raise UserError(f"{table}: some dates have the day first and some the month. Export them in one form")
    return "dmy" if example and first > 12 else "mdy"


def time_expression(database: Database, table: str, dates: str | None) -> str:
    """SQL for the table's `time_` column. It gives NULL for what it cannot read."""
    given, numeric, low, high = database.row(
        f"""SELECT count(time_), count(n), min(n), max(n)
        FROM (SELECT time_, try_cast(time_ AS DOUBLE) n FROM {table})"""
    )
    if numeric == given:
        return _plausible(_numbers(low, high)) if given else "NULL::BIGINT"
    days = [*NUMBERED[dates or _day_order(database, table)], *NAMED_MONTHS]
    days = [
        *(day.replace("Y", year) for day in days for year in ("%y", "%Y")),
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y.%m.%d",
    ]
    formats = ", ".join(literal(day + clock) for day in days for clock in CLOCKS)
    zoned = r"try_cast(regexp_replace(time_, ' ([+-][\d:]+)$', '\1') AS TIMESTAMPTZ)"
    iso = rf"""CASE WHEN NOT regexp_matches(time_, '^\d{{4}}[-/]') THEN NULL
        WHEN regexp_matches(time_, ':.*(\d ?[+-]\d|[A-Z]{{3}}$)') THEN epoch_us({zoned})
        WHEN NOT regexp_matches(time_, '[AaPp][Mm]$') THEN epoch_us(try_cast(time_ AS TIMESTAMP)) END"""
    return _plausible(f"coalesce({iso}, epoch_us(try_strptime(time_, [{formats}])))")

"""The tables and settings that `import` takes. The command line reads this too, so it imports little."""

import codecs
from collections.abc import Mapping
from typing import Literal, NamedTuple
from zoneinfo import available_timezones

from pydantic import Field, field_validator

from bundlerec.settings import Settings


class Form(NamedTuple):
    """The roles that one kind of table must have a column for, and those that it may."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        return *self.required, *self.optional


EVENT = ("order", "time", "quantity")
FORMS = {
    "orders": Form(("user", "item"), (*EVENT, "parent", "title")),
    "user_bundle": Form(("user", "bundle"), EVENT),
    "user_item": Form(("user", "item"), EVENT),
    "bundle_item": Form(("bundle", "item")),
    "items": Form(("item", "title")),
    "bundles": Form(("bundle", "title")),
}
SALES_TABLES = ("orders", "user_bundle", "user_item")
WITH_STATUS = (*SALES_TABLES, "bundle_item", "bundles")
# `time_column` holds for every table that has such a column, and `orders.time_column` for that one.
COLUMN_SETTINGS = tuple(
    dict.fromkeys(
        f"{prefix}{role}_column"
        for table, form in FORMS.items()
        for role in (*form.roles, *["status"] * (table in WITH_STATUS))
        for prefix in ("", f"{table}.")
    )
)
NO_COLUMN = "none"


class ImportRequest(Settings):
    split: Literal["auto", "time", "random"] = "auto"
    valid_from: str | None = None
    test_from: str | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    timezone: str | None = Field(None, description="of times with no zone, or an ambiguous one such as IST")
    encoding: str = "utf-8"
    trim: bool | None = None
    sales: list[str] = Field([], description="the values of a status or an event type that are sales")
    guests: list[str] = Field([], description="more customer ids that stand for nobody")
    usual_guests: bool = True
    fees: list[str] = Field([], description="more SKUs that are no products")
    usual_fees: bool = True
    match_catalogue: bool = Field(True, description="refuse a catalogue whose items are not those sold")
    columns: dict[str, str] = Field({}, description="the `COLUMN_SETTINGS` that were given")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("this encoding is unknown") from None

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str | None) -> str | None:
        if name is not None and name not in available_timezones():
            raise ValueError("write a zone such as Europe/Paris")
        return name

    def named_columns(self, table: str) -> Mapping[str, str]:
        """For each role whose column the user has named for this table, the setting that names it."""
        settings = {role: f"{role}_column" for role in (*FORMS[table].roles, "status")}
        shared = {role: setting for role, setting in settings.items() if setting in self.columns}
        return shared | {r: f"{table}.{s}" for r, s in settings.items() if f"{table}.{s}" in self.columns}

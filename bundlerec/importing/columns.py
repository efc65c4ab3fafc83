"""Which column of a file fills which role: the user's choice first, and then the best fit by name."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from bundlerec.errors import UserError
from bundlerec.importing import names
from bundlerec.importing.names import FITS, Fit, Name, parse
from bundlerec.importing.request import FEATURES, FORMS, NO_COLUMN, SALES_TABLES, ImportRequest
from bundlerec.importing.times import looks_like_clock, looks_like_date

# For each column, the cells of the first rows that are not blank.
Sample = Sequence[Sequence[str]]
DATE_WORDS = ("date", "dat", "datum", "day", "timestamp", "datetime")


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def mostly(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return sum(bool(test(cell)) for cell in cells) > len(cells) / 2


@dataclass
class Columns:
    """The roles of one file's columns. A column fills at most one."""

    table: str
    header: Sequence[str]
    request: ImportRequest
    sample: Sample = ()
    indices: dict[str, list[int]] = field(default_factory=dict)  # of the columns that fit a role best
    clock: int | None = None  # the time of day, where it stands apart from the date
    used: set[str] = field(default_factory=set)  # the settings that named one of these columns
    absent: set[str] = field(default_factory=set)  # the roles that the user has said none for

    def __post_init__(self) -> None:
        self._names = [parse(text) for text in self.header]
        self._take_named()
        if self.table == "bundle_item":
            self._find_catalogue()
        for role in sorted(FORMS[self.table].roles, key=lambda role: role != "user"):
            if role == "time":
                self._find_time()
            else:
                self._find(role, FITS[role])
        self._find_by_context()

    def free(self) -> list[int]:
        taken = {self.clock, *(index for indices in self.indices.values() for index in indices)}
        return [index for index in range(len(self.header)) if index not in taken]

    def cells(self, index: int) -> Sequence[str]:
        return self.sample[index] if self.sample else ()

    def _take_named(self) -> None:
        for role, setting in self.request.named_columns(self.table).items():
            wanted = self.request.columns[setting]
            found = [p for p, text in enumerate(self.header) if text.strip() == wanted] or [
                p for p, text in enumerate(self.header) if plain(text) == plain(wanted)
            ]
            if wanted.casefold() == NO_COLUMN:
                self.absent.add(role)
            elif found:
                self.indices[role] = found
            else:
                continue
            self.used.add(setting)

    def _find(self, role: str, fit: Callable[[Name], Fit], among: Collection[int] | None = None) -> None:
        if role in self.indices or role in self.absent or role not in FORMS[self.table].roles:
            return
        fits = {
            p: found for p in self.free() if (among is None or p in among) and (found := fit(self._names[p]))
        }
        if fits:
            self.indices[role] = [index for index, found in fits.items() if found == min(fits.values())]

    def _find_catalogue(self) -> None:
        """Beside a column of components, a plain SKU is the bundle's own."""
        lists = any(name.head in names.LISTS and names.component(name) for name in self._names)
        # In a table of products that lists each one's items, a `Parent` is a variant's.
        self._find("bundle", lambda name: None if lists and name.has("parent") else names.bundle(name))
        if "bundle" not in self.indices or lists:
            self._find("item", names.component)
        if "item" in self.indices:
            self._find("bundle", names.item)
        self._find("item", names.item)
        self._find("item", names.component)

    def _find_by_context(self) -> None:
        """Names that mean a role only in this kind of table."""

        def called(*texts: str) -> Callable[[Name], Fit]:
            return lambda name: (0,) if " ".join(name.words) in texts else None

        if self.table in ("user_bundle", "bundles"):
            self._find("bundle", names.item)
        if self.table == "orders":
            if any(self._names[index].words == ("name",) for index in self.indices.get("title", ())):
                del self.indices["title"]  # there a bare "name" is an order's or a customer's
                self._find("title", lambda name: None if name.words == ("name",) else names.title(name))
            numbered = [p for p in self.free() if mostly(re.compile(r"\S*\d\S*").fullmatch, self.cells(p))]
            self._find("order", called("name"), numbered)
        if self.table == "carts":
            self._find("order", called("cart"))
        elif self.table not in SALES_TABLES:
            self._find("item" if self.table == "items" else "bundle", called("id"))
            self._find("title", called("intent"))

    def _find_time(self) -> None:
        fitting = [index for index in self.free() if names.time(self._names[index])]
        clocks = [index for index in fitting if mostly(looks_like_clock, self.cells(index))]
        self._find(
            "time", names.time, [index for index in fitting if mostly(looks_like_date, self.cells(index))]
        )
        if not set(self._dates()) - set(fitting):  # else `time` may be the hour of that day, as 1630
            self._find("time", names.time, set(fitting) - set(clocks))
        if clocks and "time" in self.indices and not mostly(_has_hour, self.cells(self.indices["time"][0])):
            self.clock = clocks[0]

    def _dates(self) -> list[int]:
        """The free columns that may hold dates. A column of ids may hold any numbers."""
        return [
            index
            for index in self.free()
            if (cells := self.cells(index))
            and (
                (self._names[index].has(*DATE_WORDS) and mostly(re.compile(r"\d").search, cells))
                or (
                    mostly(looks_like_date, cells)
                    and not (self._names[index].key and mostly(str.isdigit, cells))
                )
            )
        ]

    def checked(self, source: str) -> dict[str, int]:
        """The index of each role's column, if nothing is missing or in doubt."""
        for role, setting in self.request.named_columns(self.table).items():
            if "." in setting and setting not in self.used:
                raise UserError(f"{setting}={self.request.columns[setting]}: {source} has no such column")
            for other, indices in self.indices.items():
                if other != role and indices == self.indices.get(role):
                    raise UserError(
                        f"in {source}, {self.header[indices[0]]!r} cannot be both the {role} and "
                        f"the {other}. "
                        f"Name a column for one table alone, as in {self.table}.{role}_column="
                    )
        # With neither, nothing would group its lines.
        needs_user = self.table == "orders" and "order" not in self.indices
        for role in ["user"] * needs_user + [*FORMS[self.table].required]:
            if role not in self.indices:
                seen = ", ".join(repr(name[:40]) for name in self.header[:20])
                raise UserError(
                    f"{source} has no {role} column; its columns are {seen or 'none'}. "
                    f"Give it a header row, or name the column with {self.table}.{role}_column="
                )
        for role, indices in self.indices.items():
            if len(indices) > 1 and role not in FEATURES[1:]:
                both = " and ".join(repr(self.header[index]) for index in indices[:2])
                raise UserError(
                    f"{source} has two {role} columns, {both}: choose with {self.table}.{role}_column="
                )
        if self.table in ("items", "bundles") and not self.indices.keys() & {*FEATURES, "status"}:
            raise UserError(
                f"{source} has no title column, and none of category, price or cost. Name one with "
                f"{self.table}.title_column="
            )
        undated = "time" not in {*self.indices, *self.absent}
        if undated and self.table in SALES_TABLES and self.request.split != "random":
            for index in self._dates():
                raise UserError(
                    f"in {source}, {self.header[index]!r} seems to hold dates. If they are those of "
                    f"the sales, "
                    f"name it with {self.table}.time_column=; if not, say {self.table}.time_column=none"
                )
        return {role: indices[0] for role, indices in self.indices.items()}


def _has_hour(cell: str) -> bool:
    return (":" in cell and not cell.endswith(" 00:00:00")) or (
        cell.replace(".", "").isdigit() and len(cell) > 8
    )

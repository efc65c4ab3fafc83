"""Reading a shop's tables. The split is in test_import_split.py."""

import csv
import gzip
import io
import json
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundlerec
from bundlerec import UserError
from bundlerec.data.prepared import PreparedDataset
from tests.support import imported, pairs_of

HEADER = ["order_id", "customer_id", "sku", "quantity", "order_date"]
DAYS = [datetime(2026, 1, 5, 15, 30) + timedelta(days=3 * n) for n in range(12)]
CUSTOMERS = ["007", "7", "NA", "9007199254740993123", "客户", 'a,"b";c']
LINES = [
    [f"o{n}", CUSTOMERS[n % 6], sku, "1", day] for n, day in enumerate(DAYS) for sku in (f"K{n % 5}", "01")
]
CATALOGUE = pa.table(
    {"bundle": ["K0", "K0", "K1", "K2", "K3", "K4"], "item": ["01", "1", "1", "2", "3", "4"]}
)


def as_csv(rows=LINES, header=HEADER, when=str, **dialect):
    stream = io.StringIO()
    cells = ([when(cell) if isinstance(cell, datetime) else cell for cell in row] for row in rows)
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows([header, *cells])
    return stream.getvalue()


def read(folder, content, name="orders.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return imported(orders=folder / name, **{"bundle_item": CATALOGUE} | options)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return read(tmp_path_factory.mktemp("clean"), as_csv())


def test_a_clean_file(clean):
    assert (clean.split.valid_from, clean.split.test_from) == ("2026-01-29T00:00:00", "2026-02-01T00:00:00")
    assert pairs_of(clean, "train") == {(CUSTOMERS[n % 6], f"K{n % 5}") for n in range(8)}
    assert pairs_of(clean, "valid") == {("NA", "K3")}
    assert pairs_of(clean, "test") == {(CUSTOMERS[3], "K4"), ("客户", "K0"), (CUSTOMERS[5], "K1")}
    assert pairs_of(clean, "user_item") == {(customer, "01") for customer in CUSTOMERS}


def spelt(form):
    return as_csv(when=lambda day: day.strftime(form))


AS_SAVED = {
    "bom and crlf": "\ufeff" + as_csv(lineterminator="\r\n"),
    "mixed line ends": as_csv().replace("\n", "\r\n", 3).rstrip(),
    "semicolons": as_csv(delimiter=";"),
    "separator hint": "sep=;\n" + as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "blank rows": as_csv([[], *LINES[:4], [""] * 5, ["  "], *LINES[4:], []]),
    "title": 'Sales report,,,,\n\n"Made on\nMonday, early",,,,\n' + as_csv(),
    "letter case": as_csv(header=["Order ID", "CUSTOMER-ID", "Sku", "Qty", "Order Date"]),
    "other columns": as_csv([[n, *row, "a\nb"] for n, row in enumerate(LINES)], ["", *HEADER, "note"]),
    "other order": as_csv([row[::-1] for row in LINES[::-1]], HEADER[::-1]),
    "repeated header": as_csv([*LINES[:6], HEADER, *LINES[6:]]),
    "totals": as_csv([*LINES, ["Total", "", "", "24", ""]]),
    "blank on an order's later lines": as_csv(
        [[o, "", s, q, ""] if s == "01" else [o, c, s, q, d] for o, c, s, q, d in LINES]
    ),
    "day and hour apart": as_csv(
        [[*row[:4], *str(row[4]).split()] for row in LINES], [*HEADER[:4], "Date", "Time"]
    ),
    "day first": spelt("%d/%m/%Y %H:%M"),
    "month first": spelt("%m/%d/%y %I:%M %p"),
    "dots": spelt("%d.%m.%Y %H:%M:%S"),
    "month's name": spelt("%b %d, %Y %H:%M"),
    "zulu": spelt("%Y-%m-%dT%H:%M:%S.000Z"),
    "offset": as_csv(when=lambda day: f"{day + timedelta(hours=11)} +1100"),
    "seconds": as_csv(when=lambda day: int(day.replace(tzinfo=UTC).timestamp())),
    "milliseconds": as_csv(when=lambda day: int(day.replace(tzinfo=UTC).timestamp() * 1000)),
    "short year first": spelt("%y/%m/%d %H:%M"),
    "short year first, with dots": spelt("%y.%m.%d %H:%M"),
    "short year last": spelt("%d/%m/%y %H:%M"),
    "whole floats": as_csv([[o, c, s, "1.0", d] for o, c, s, _, d in LINES]),
    "serial days": as_csv(when=lambda day: (day - datetime(1899, 12, 30)) / timedelta(days=1)),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_data_set(clean, tmp_path, form):
    found = read(tmp_path, AS_SAVED[form])
    assert (found.fingerprint(), found.split.valid_from) == (clean.fingerprint(), clean.split.valid_from)


def test_every_format_gives_the_same_data_set(clean, tmp_path):
    frame = pd.DataFrame(LINES, columns=HEADER).astype({"quantity": float})
    pq.write_table(pa.table(frame), tmp_path / "it's [1].parquet")
    for part in range(2):
        (tmp_path / f"part{part}.csv").write_text(as_csv(LINES[part::2], delimiter=",;"[part]), "utf-8")
    objects = "".join(json.dumps(dict(zip(HEADER, row, strict=True)), default=str) + "\n" for row in LINES)
    shops = [
        *(
            imported(orders=o, bundle_item=CATALOGUE)
            for o in (frame, tmp_path / "it's [1].parquet", tmp_path / "part*")
        ),
        read(tmp_path, gzip.compress(as_csv().encode()), "orders.csv.gz"),
        read(tmp_path, objects.replace(f'"{CUSTOMERS[3]}"', CUSTOMERS[3]), "orders.jsonl"),
        read(tmp_path, as_csv().encode("utf-16"), encoding="utf-16"),
        read(
            tmp_path,
            as_csv(header=[*"abcde"]),
            **{
                f"{role}_column": name
                for role, name in zip(["order", "user", "item", "quantity", "time"], "abcde", strict=True)
            },
        ),
    ]
    assert [shop.fingerprint() for shop in shops] == [clean.fingerprint()] * len(shops)


def with_cell(column, value, row=0):
    return as_csv(
        [
            [value if (r, c) == (row, column) else cell for c, cell in enumerate(line)]
            for r, line in enumerate(LINES)
        ]
    )


REFUSED = {
    "dates=dmy or dates=mdy": as_csv(when=lambda day: f"{day.day % 12 + 1}/02/2026"),
    "cannot read the time 'soon'": with_cell(4, "soon"),
    "placeholder for a date": as_csv(when=lambda day: day if day.day % 2 else "9999-12-31"),
    "the year could be first or last": as_csv(when=lambda day: f"2{day.day % 3}/01/2{day.day % 4}"),
    "time zone IST is ambiguous": spelt("%Y-%m-%d %H:%M IST"),
    "'when' seems to hold dates": as_csv(header=[*HEADER[:4], "when"]),
    "'c5' seems to hold dates": as_csv(header=[*HEADER[:4], "c5"], when=lambda day: f"{day:%Y%m%d}"),
    "'ship_date' seems to hold dates": as_csv(header=[*HEADER[:4], "ship_date"]),
    r"SKU \('sku'\) is blank in 24 of 24": as_csv([[*row[:2], "", *row[3:]] for row in LINES]),
    "cannot read the quantity 'two'": with_cell(3, "two"),
    "a spreadsheet has rounded": with_cell(1, "9.00720E+18"),
    "differ only in spaces": with_cell(1, "007 "),
    "how accents or digits are encoded": as_csv(
        [*LINES, *(["o", name, "K0", "1", DAYS[0]] for name in ("\xe9", "e\u0301"))]
    ),
    "Line: 3": as_csv([LINES[0], [*LINES[1], "a cell too many"], *LINES[2:]]),
    "257 characters, and the limit is 256": with_cell(1, "x" * 257),
    "has no user column": as_csv(header=["order", "who", "sku", "qty", "date"]),
    "two user columns": as_csv(header=["client_id", *HEADER[1:]]),
    "encoding=cp1252": as_csv().replace("客户", "é").encode("cp1252"),
    "not utf-8 text": as_csv().encode("utf-16-le"),
    "cannot read .*orders.csv": as_csv() + 'o99,"unclosed,K0,1,2026-03-01\no100,b,K0,1,2026-03-01\n',
    "its columns are ''": "",
    "no customer bought a bundle": as_csv(LINES[1::2]),
    "with no sale": as_csv(when=lambda day: "2026-01-01"),
    "1 sales have no time": as_csv([*LINES, ["o99", "z", "K0", "1", ""]]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_names_its_cause_and_leaves_nothing(tmp_path, message):
    content = REFUSED[message]
    (tmp_path / "orders.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        bundlerec.import_data(
            orders=tmp_path / "orders.csv", bundle_item=CATALOGUE, out=tmp_path / "new/data"
        )
    assert [file.name for file in tmp_path.iterdir()] == ["orders.csv"]


def test_an_option_settles_what_is_ambiguous(clean, tmp_path):
    assert read(tmp_path, with_cell(1, "007 "), trim=True).fingerprint() == clean.fingerprint()
    assert "007 " in read(tmp_path, with_cell(1, "007 "), trim=False).ids["user"].ids.to_pylist()
    months = as_csv([[*row[:4], f"02/{n // 2 + 1}/2026"] for n, row in enumerate(LINES)])
    cuts = [read(tmp_path, months, dates=dates).split.valid_from[:10] for dates in ("dmy", "mdy")]
    assert cuts == ["2026-09-02", "2026-02-09"]


def test_a_bundle_past_the_limit_is_refused(tmp_path):
    huge = pa.table({"bundle": ["K0"] * 10_001, "item": range(10_001)})
    with pytest.raises(UserError, match="10,001 items, and the limit is 10,000"):
        read(tmp_path, as_csv(), bundle_item=huge)


def test_every_row_is_accounted_for(tmp_path):
    more = [
        ["p1", "", "K0", "1", DAYS[0]],
        ["p2", "x", "", "1", DAYS[0]],
        ["p3", "x", "K1", "0", DAYS[0]],
        *(["p4", "x", sku, "2", DAYS[0]] for sku in ("K2", "K3", "K4")),
        ["p5", "x", "K2", "(2)", DAYS[1]],
        ["p5", "x", "K3", "-1", DAYS[1]],  # of two
        ["p6", "x", "K4", "-2", DAYS[-1]],  # after the cut
        [""] * 5,
    ]
    shop = read(tmp_path, as_csv(LINES + more), valid_from="2026-01-29", test_from="2026-02-01")
    assert {bundle for user, bundle in pairs_of(shop, "train") if user == "x"} == {"K3", "K4"}
    counts = {name: count for name, count in shop.split.rows.items() if count}
    assert counts.pop("rows read") == len(LINES + more) == sum(counts.values())
    assert counts == {
        "blank rows": 1,
        "rows with no product": 1,
        "rows with no customer": 1,
        "rows of quantity zero": 1,
        "returns": 3,
        "purchases cancelled by a return": 1,
        "repeat purchases": 6,
        "distinct pairs kept": 20,
    }


def test_a_parent_sku_stands_for_the_catalogue():
    sales = [(f"u{n}", f"K{n % 2}", day) for n, day in enumerate(DAYS)]
    lines = [(user, item, kit, day, f"The {item}") for user, kit, day in sales for item in ("a", kit.lower())]
    lines += [
        ("u0", "z", None, DAYS[0], None),
        ("u1", "z", "z", DAYS[0], None),
        ("u2", "late", "K0", DAYS[-1], None),
    ]
    shop = imported(
        orders=pd.DataFrame(lines, columns=["customer", "SKU", "Parent SKU", "date", "Product name"])
    )
    assert pairs_of(shop, "bundle_item") == {("K0", "a"), ("K0", "k0"), ("K1", "a"), ("K1", "k1")}
    assert pairs_of(shop, "user_item") == {("u0", "z"), ("u1", "z")}
    assert pairs_of(shop, "train") == {
        (user, kit) for user, kit, day in sales if day.isoformat() < shop.split.valid_from
    }
    assert shop.ids["bundle"].titles.to_pylist() == ["The a + The k0", "The a + The k1"]


# Line breaks inside an id are left out: a text file's are made uniform.
IDS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1, max_size=20).filter(
    lambda text: text.strip(" \t\n\f\r") and not text.isspace()
)


@settings(max_examples=15)
@given(
    st.sets(
        IDS | st.sampled_from(["007", "7", "NA", "null", "1e5", "7.0", "#x", "\\N"]), min_size=3, max_size=25
    )
)
def test_ids_round_trip_exactly(names):
    sales = [[name, other, n] for n, name in enumerate(sorted(names)) for other in [min(names)]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "sales.csv").write_text(as_csv(sales, ["user", "bundle", "time"]), "utf-8")
        (folder / "kits.csv").write_text(
            as_csv([[name, name] for name in names], ["bundle", "item"]), "utf-8"
        )
        tables = {"user_bundle": folder / "sales.csv", "bundle_item": folder / "kits.csv"}
        cuts = {"valid_from": "1970-01-01T00:00:01", "test_from": "1970-01-01T00:00:02"}
        bundlerec.import_data(
            **tables, **cuts, trim=False, usual_guests=False, usual_fees=False, out=folder / "data"
        )
        assert {*PreparedDataset(folder / "data").dataset.ids["item"].ids.to_pylist()} == names
        bundlerec.train(model="popularity", data=folder / "data", out=folder / "run")
        bundlerec.recommend(folder / "run", k=99, repeats=True, out=folder / "top.jsonl")
        rows = map(json.loads, (folder / "top.jsonl").read_bytes().splitlines())
        assert {(row["user"], row["bundle"]) for row in rows} == {(a, b) for a in names for b in names}


def test_an_existing_folder_is_kept(tmp_path):
    tables = {"orders": pd.DataFrame(LINES, columns=HEADER), "bundle_item": CATALOGUE, "out": tmp_path}
    assert bundlerec.import_data(**tables) == bundlerec.import_data(**tables)
    before = PreparedDataset(tmp_path).fingerprint
    with pytest.raises(UserError, match="holds something else"):
        bundlerec.import_data(**tables, split="random")
    assert PreparedDataset(tmp_path).fingerprint == before

"""Exports in the shapes that shop systems write, with rows that are no sales and values that are wrong."""

import json
from dataclasses import replace
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bundlerec
from bundlerec import UserError
from bundlerec.data.opening import open_dataset
from bundlerec.importing.fees import is_fee
from bundlerec.importing.statuses import is_sale
from tests.support import imported, pairs_of, public_data

KITS = pd.DataFrame([(f"K{k}", f"{340 + (2 * k + n) % 20:04d}") for k in range(10) for n in range(3)])
KITS.columns = ["bundle", "item"]


def _orders():
    rng, rows = np.random.default_rng(0), []
    for order in range(200):
        time, user = datetime(2025, 1, 2, 9) + pd.Timedelta(hours=37 * order), str(101 + rng.integers(40))
        rows += [(f"o{order}", user, rng.choice(KITS[kind]), "1", str(time)) for kind in ("bundle", "item")]
    return pd.DataFrame(rows, columns=["order", "customer", "sku", "qty", "date"])


ORDERS = _orders()
# Orders of customers old and new, which would change the data if they counted.
MORE = ORDERS[::2][:30].assign(order=[f"x{n}" for n in range(30)], sku="K9").reset_index(drop=True)
MORE.loc[:9, "customer"] = "999"


def shop_of(*frames, **settings):
    return imported(
        **{"orders": pd.concat(frames or [ORDERS], ignore_index=True), "bundle_item": KITS} | settings
    )


def content(shop):
    """All that a model of bundles reads."""
    return (
        replace(shop, events=None, features={}).fingerprint(),
        shop.split.valid_from,
        shop.split.test_from,
        shop.split.last_sale,
    )


@pytest.fixture(scope="module")
def clean():
    return content(shop_of())


SAMPLES = {
    "plain.csv": {},
    "shopify.csv": {"pairs": (235, 244)},
    "events.csv": {},
    "pandas-*.csv": {},
    "amazon-quoted-word.txt": {},
    "amazon-lone-quotes.txt": {},
    "odoo-sales.csv": {"catalogue": "odoo-kits.csv"},
    "magento.csv": {},
    **{
        name: {"orders": "plain.csv", "catalogue": name}
        for name in ("kits-as-lists.csv", "kits-sku-component.csv")
    },
    "woocommerce-products.csv": {"orders": "plain.csv", "catalogue": "woocommerce-products.csv"},
}


def _sample(orders, catalogue="kits.csv"):
    folder = public_data("../exports")
    return imported(orders=folder / orders, bundle_item=folder / catalogue)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_exports_need_no_settings(name):
    case = SAMPLES[name]
    shop = _sample(case.get("orders", name), case.get("catalogue", "kits.csv"))
    everything = shop.with_nothing_held_out().interactions
    assert [len(ids) for ids in shop.ids.values()] == [60, 12, 30] and shop.split.by == "time"
    assert (everything.user_bundle.pairs, everything.user_item.pairs) == case.get("pairs", (255, 273))
    assert everything.bundle_item.pairs == 48


def test_the_sample_with_guests():
    shop = _sample("woocommerce-guests.csv")
    assert len(shop.ids["user"]) == 58 and shop.split.rows["rows of guests: 0"] == 209


def test_the_real_shop():
    kits = pd.DataFrame({"bundle": "22423", "item": ["85123A", "22699", "84879"]})
    shop = imported(orders=public_data("online-retail") / "orders.csv.gz", bundle_item=kits)
    items, fees = (
        shop.ids["item"],
        {what.partition(": ")[2] for what in shop.split.rows if "not products" in what},
    )
    assert items.labels(items.rows_of(["85123A"])) == ["WHITE HANGING HEART T-LIGHT HOLDER"]
    assert {"POST", "DOT", "M", "C2", "D", "BANK CHARGES", "AMAZONFEE", "CRUK", "B"} <= fees
    # Carriage, packing, a gift voucher and an adjustment.
    assert {sku for sku in fees if sku[0].isdigit()} == {"23444", "23574", "22016", "23595"}
    assert shop.ids["user"].rows_of(["12347"])[0] >= 0


def test_the_benchmark_format_needs_no_item_history(files, shop):
    (files / "user_item.txt").unlink()
    found = open_dataset(str(files)).dataset.interactions
    assert (found.user_item.pairs, found.user_bundle.pairs) == (0, shop.interactions.user_bundle.pairs)


NOT_SALES = [
    ("Order Status", "Completed", "Cancelled"),
    ("payment_state", "PARTIALLY_REFUNDED", "payment_failed"),
    ("post_status", "wc-processing", "wc-refunded"),
    ("behavior_type", "buy", "pv"),
    ("eventName", "Order Completed", "addToCart"),
    ("outcome", "paid", "voided"),
    ("state", "sale", "cancel"),
    ("Fulfillment Status", "with the courier", "returned"),
    ("cancellation_date", None, "2025-12-01"),
    ("cancelled_at", "0000-00-00 00:00:00", "2025-12-01 10:00:00"),
    ("is_cancelled", "False", "True"),
    ("purchased", "1", "0"),
]


@pytest.mark.parametrize(("column", "sale", "other"), NOT_SALES)
def test_rows_that_are_no_sales_are_left_out_and_counted(clean, column, sale, other):
    shop = shop_of(ORDERS.assign(**{column: sale}), MORE.assign(**{column: other}))
    assert content(shop) == clean
    assert [rows for what, rows in shop.split.rows.items() if what.startswith(f"not sales: {column}")] == [30]


@pytest.mark.parametrize(
    ("column", "usual", "other"),
    [("State", "CA", "OK"), ("customer_status", "active", "cancelled"), ("Refunded Amount", "0.00", "2.50")],
)
def test_a_column_about_something_else_rules_nothing_out(column, usual, other):
    found = shop_of(ORDERS.assign(**{column: usual}), MORE.assign(**{column: other}))
    assert content(found) == content(shop_of(ORDERS, MORE))


def test_a_status_that_is_not_understood_is_named_and_can_be_settled(clean):
    frames = ORDERS.assign(status="livrée"), MORE.assign(status="annulée")
    with pytest.raises(UserError, match=r"'status' is sometimes 'annulée', 'livrée'.*sales="):
        shop_of(*frames)
    assert content(shop_of(*frames, sales=["Livrée"])) == clean
    assert content(shop_of(*frames, status_column="none")) == content(shop_of(ORDERS, MORE))
    assert [is_sale(value) for value in ("not cancelled", "refund denied", "3")] == [None] * 3


def test_a_status_on_an_orders_first_row_is_the_orders_and_a_lines_is_its_own(clean):
    cancelled = pd.concat([MORE.assign(cancelled_at="2025-12-01"), MORE.assign(sku="K8")]).sort_index(
        kind="stable"
    )
    assert content(shop_of(ORDERS, cancelled)) == clean
    one_line = ORDERS[:20:2].assign(sku="K9", line_status="cancelled")
    assert content(shop_of(one_line, ORDERS)) == clean


def test_a_refund_on_a_row_of_its_own_still_undoes_the_sale(clean):
    refunds = MORE[:10].assign(order="r", qty="-1", type="refund")
    found = shop_of(ORDERS.assign(type="sale"), MORE[:10].assign(type="sale"), refunds)
    assert "999" not in found.ids["user"].ids.to_pylist() and found.split.rows["returns"] == 10


@pytest.mark.parametrize(
    "name", ["0", "0.0", "-1", "Guest", "anonymous", "guest@shop.example", "NULL", "00000"]
)
def test_a_placeholder_customer_is_a_guest(clean, name):
    assert content(shop_of(ORDERS, MORE[:3].assign(customer=name))) == clean


def test_customer_zero_is_a_person_where_ids_count_from_zero_unless_far_the_busiest():
    counted = ORDERS.assign(customer=ORDERS["customer"].astype(int) - 101)
    crowd = pd.concat([MORE] * 2).assign(customer=0)
    shops = shop_of(counted), shop_of(counted, crowd), shop_of(counted, crowd, usual_guests=False)
    assert ["0" in shop.ids["user"].ids.to_pylist() for shop in shops] == [True, False, True]


def test_overlapping_files_count_a_shared_line_once_with_its_latest_status(clean, tmp_path):
    undone = MORE.assign(date=ORDERS["date"][200])
    pd.concat([ORDERS[:300], undone]).assign(status="paid").to_csv(tmp_path / "b-older.csv", index=False)
    newer = [ORDERS[100:].assign(status="paid"), undone.assign(status="refunded")]
    pd.concat(newer).to_csv(tmp_path / "a-newer.csv", index=False)
    shop = shop_of(orders=tmp_path)
    assert content(shop) == clean and shop.split.rows["rows that another file has too"] == 230


def test_fees_are_listed_and_the_list_can_be_changed(clean):
    lines = [MORE.assign(sku="SHIPPING-STD"), MORE.assign(sku="77", title="Card fee"), MORE.assign(sku="Z")]
    shop = shop_of(ORDERS, *lines, fees=["Z"])
    assert content(shop) == clean
    assert [shop.split.rows[f"not products: {sku}"] for sku in ("SHIPPING-STD", "77", "Z")] == [30] * 3
    assert {"SHIPPING-STD", "77"} <= set(
        shop_of(ORDERS, *lines, usual_fees=False).ids["item"].ids.to_pylist()
    )


def test_products_that_sound_like_fees_are_kept():
    titles = [
        "Felt tip",
        "Baby carriage",
        "Shipping container lunch box",
        "Coffee",
        "User manual",
        "Postcard",
    ]
    assert not any(is_fee(title, True) for title in titles)
    assert not any(is_fee(sku, False) for sku in ["POST-17", "SHIP2", "TAXI", "COFFEE-1", "TOFFEE", "CARD"])


ABSURD = ["2062-05-01 10:00:00", "1970-01-01", "0", "9999-12-31", "0000-00-00", "2026-09-01", "2005-03-01"]


@settings(max_examples=14)
@given(st.sampled_from(ABSURD), st.sampled_from(["cancelled", "click", "failed"]), st.integers(0, 99))
def test_rows_that_are_no_sales_and_an_absurd_date_change_no_list(clean, date, status, seed):
    """A model is a function of the data set's content."""
    rng = np.random.default_rng(seed)
    noise = pd.DataFrame({name: rng.choice(column, 300) for name, column in ORDERS.items()})
    noise = noise.assign(order=[f"n{n}" for n in range(300)], status=status)
    stray = ORDERS.sample(1, random_state=seed).assign(order="stray", date=date, status="paid")
    everything = pd.concat([ORDERS.assign(status="paid"), noise, stray]).sample(frac=1, random_state=seed)
    assert content(shop_of(everything)) == clean


def test_a_late_date_that_could_be_real_does_not_take_over_the_best_sellers():
    before, after = shop_of(), shop_of(ORDERS, MORE[:1].assign(date="2026-04-01"))
    np.testing.assert_allclose(after.recent_sales["now"], before.recent_sales["now"], rtol=0.3)


@pytest.mark.parametrize("form", ["%Y%m%d", "%y%m%d", "%d%m%Y"])
def test_one_zero_among_packed_dates_changes_no_other(form):
    days = pd.to_datetime(ORDERS["date"]).dt
    found = shop_of(ORDERS.assign(date=days.strftime(form)), MORE[:1].assign(date="0"))
    assert content(found) == content(shop_of(ORDERS.assign(date=days.strftime("%Y-%m-%d"))))


@pytest.mark.parametrize(
    ("zone", "form"),
    [
        ("Europe/Paris", "%Y-%m-%d %H:%M:%S Europe/Paris"),
        ("Europe/Paris", "%Y-%m-%dT%H:%M:%S%z[Europe/Paris]"),
        ("Europe/Paris", "%d.%m.%Y %H:%M %Z"),
        ("Europe/London", "%Y-%m-%d %H:%M:%S %Z"),
        ("America/Chicago", "%m/%d/%Y %I:%M %p %Z"),
        ("Etc/GMT-2", "%Y-%m-%d %H:%M:%S GMT+2"),
        ("Asia/Kolkata", "%a %b %d %Y %H:%M:%S GMT%z (India Standard Time)"),
        ("Asia/Kolkata", "%Y-%m-%d %H:%M:%S"),
    ],
)
def test_time_zones(clean, zone, form):
    local = [datetime.fromisoformat(t).replace(tzinfo=UTC).astimezone(ZoneInfo(zone)) for t in ORDERS["date"]]
    setting = {"timezone": zone} if form.endswith("%S") else {}
    assert content(shop_of(ORDERS.assign(date=[f"{t:{form}}" for t in local]), **setting)) == clean


def test_an_items_title_is_its_commonest():
    orders = ORDERS.assign(title="Mug " + ORDERS["sku"])
    items = shop_of(orders, orders.drop_duplicates("sku").assign(title="?")).ids["item"]
    assert items.titles.to_pylist() == [f"Mug {sku}" for sku in items.ids.to_pylist()]


def test_a_later_row_that_names_an_item_as_a_parent_changes_no_training_pair():
    is_kit = ORDERS["sku"].str.startswith("K")
    lines = ORDERS.assign(parent=ORDERS["sku"].where(is_kit), sku=ORDERS["sku"].mask(is_kit, "part"))
    late = lines[-1:].assign(parent="0342", sku="0343")
    shops = [
        shop_of(*frames, bundle_item=None, valid_from="2025-08-01") for frames in ([lines], [lines, late])
    ]
    for name in ("train", "user_item"):
        assert pairs_of(shops[0], name) == pairs_of(shops[1], name)


@pytest.mark.parametrize(
    ("message", "items"),
    [("such as '340' against '0340'", KITS["item"].astype(int)), ("only 0 of the 20", "P-9" + KITS["item"])],
)
def test_a_catalogue_in_other_ids_is_refused(message, items):
    with pytest.raises(UserError, match=message):
        shop_of(bundle_item=KITS.assign(item=items))
    assert len(shop_of(bundle_item=KITS.assign(item=items), match_catalogue=False).ids["item"]) == 40


@pytest.mark.parametrize("join", [list, "|".join, " ".join, json.dumps])
def test_a_kits_items_as_a_list_in_one_cell(clean, join):
    lists = KITS.groupby("bundle", as_index=False)["item"].agg(lambda items: join(list(items)))
    assert content(shop_of(bundle_item=lists)) == clean


def test_ids_that_a_spreadsheet_has_changed(clean):
    exponents = ORDERS.assign(customer=[f"{int(customer):.2E}" for customer in ORDERS["customer"]])
    assert content(shop_of(exponents, MORE.assign(sku="#N/A"), MORE.assign(sku="-"))) == clean
    with pytest.raises(UserError, match="differ only"):
        shop_of(ORDERS, MORE.assign(sku="K\uff19"))


def test_a_blank_bundle_in_a_table_of_products_is_none():
    products = pd.concat([KITS, pd.DataFrame({"item": ["loose"]})])
    assert pairs_of(shop_of(bundle_item=products), "bundle_item") == set(KITS.itertuples(False, None))


def test_workbooks_folders_partitions_and_json_arrays(clean, tmp_path):
    typed = ORDERS.astype({"customer": float, "qty": int, "date": "datetime64[us]"})
    with pd.ExcelWriter(tmp_path / "shop.xlsx") as book:
        typed[:250].to_excel(book, sheet_name="Spring", index=False, startrow=2)
        typed[200:].to_excel(book, sheet_name="Autumn", index=False)
        KITS.to_excel(book, sheet_name="Kits", index=False)
    parts = pd.concat([typed.assign(status="paid"), MORE.astype(typed.dtypes).assign(status="void")])
    parts.to_parquet(tmp_path / "parts", partition_cols=["status", "qty"], index=False)
    (tmp_path / "parts/_SUCCESS").touch()
    ORDERS.to_json(tmp_path / "array.json", orient="records", indent=1)
    for name in ("shop.xlsx", "parts", "array.json"):
        assert content(shop_of(orders=tmp_path / name, bundle_item=f"{tmp_path}/shop.xlsx#Kits")) == clean


@pytest.mark.parametrize("separator", [",", "\t"])
def test_stray_quotation_marks_swallow_no_row(clean, tmp_path, separator):
    titles = ['"Sunrise mug', "Plain", 'Tray 9"', '"Quoted" word', '"two\nlines"'] * 80
    rows = [ORDERS.assign(title="").columns, *ORDERS.assign(title=titles).to_numpy()]
    (tmp_path / "orders.txt").write_text("".join(separator.join(row) + "\n" for row in rows))
    assert content(shop_of(orders=tmp_path / "orders.txt")) == clean


def served(folder, **tables):
    bundlerec.import_data(**tables, out=folder / "data")
    bundlerec.train(model="pooled", epochs=1, min_valid_users=1, data=folder / "data", out=folder / "run")
    return bundlerec.load(folder / "run")


def offered(model, **request):
    return set(model.recommend(k=99, repeats=True, **request)["bundle"].to_pylist())


def test_only_the_catalogues_bundles_are_offered(tmp_path):
    sales = ORDERS[::2].rename(columns={"sku": "bundle"})
    catalogue = KITS[KITS["bundle"] != "K1"].assign(
        status=lambda kits: np.where(kits["bundle"] == "K2", "Archived", "active")
    )
    model = served(tmp_path, user_bundle=sales, bundle_item=catalogue)
    bundlerec.refit(run=tmp_path / "run", out=tmp_path / "refit")
    on_sale = set(KITS["bundle"]) - {"K1", "K2"}
    assert offered(model) == offered(bundlerec.load(tmp_path / "refit")) == on_sale
    assert set(model.similar(bundles=["K0", "K3"], k=99)["similar"].to_pylist()) == on_sale


def test_unavailable_goes_by_a_kits_latest_contents(tmp_path):
    kits = ORDERS[::2].rename(columns={"sku": "parent"})
    part = np.where((kits["parent"] == "K1") & (kits["date"] > "2025-10"), "new-", "old-") + kits["parent"]
    model = served(tmp_path, orders=kits.assign(sku=part))
    assert ["K1" in offered(model, unavailable=[item]) for item in ("old-K1", "new-K1")] == [True, False]

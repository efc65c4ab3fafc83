"""A data set keeps its orders and its products' features, and shows them as of a time."""

import pandas as pd
import pytest

import bundlerec
from bundlerec.data.prepared import PreparedDataset
from bundlerec.data.stream import batches
from tests.support import dense, imported, public_data

COLUMNS = ["order", "customer", "sku", "qty", "date", "Product name", "Unit price", "Category"]
LINES = [
    ("1", "a", "K", 1, "2026-01-01", "Kit", "9.00", "sets"),
    ("1", "a", "x", 2, "2026-01-01", "Mug", "2.00", "kitchen"),
    ("1", "a", "x", 1, "2026-01-01", "Mug", "2.00", "kitchen"),
    ("2", "guest", "x", 5, "2026-01-02", "Mug", "2,00 €", "kitchen"),
    ("2", "guest", "only for guests", 1, "2026-01-02", "Pin", "$1,200.50", None),
    ("3", "b", "K", 1, "2026-01-12", "Kit", "9.00", "sets"),
    ("3", "b", "x", 1, "2026-01-12", "Cup", "3.00", "kitchen"),
    ("4", "a", "K", 1, "2026-01-22", "Kit", "7.00", "sets"),
    *[("4", "a", "x", 1, "2026-01-22", "Cup", "4.00", "sale")] * 4,
    ("4", "a", "y", 1, "2026-01-22", "Lid", "1.00", "sale"),
]
TABLES = {
    "bundle_item": pd.DataFrame({"bundle": "K", "item": ["x", "y"]}),
    "items": pd.DataFrame({"sku": ["x"], "cost": [0.5]}),
    "valid_from": "2026-01-11",
    "test_from": "2026-01-21",
}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events") / "data"
    bundlerec.import_data(orders=pd.DataFrame(LINES, columns=COLUMNS), **TABLES, out=folder)
    return PreparedDataset(folder)


def test_orders_keep_their_buyer_time_and_quantities(prepared):
    dataset = prepared.dataset
    events = dataset.at("now").events
    assert [dataset.ids["user"].labels([u])[0] if u >= 0 else None for u in events.users] == [
        "a",
        None,
        "b",
        "a",
    ]
    assert events.timestamps.astype("datetime64[us]").astype("datetime64[D]").astype(str).tolist() == sorted(
        {line[4] for line in LINES}
    )
    skus = dataset.ids["item"].ids_of(events.items.indices).to_pylist()
    assert list(zip(events.items.row_ids(), skus, events.item_quantities, strict=True)) == [
        (0, "x", 3),
        (1, "x", 5),
        (1, "only for guests", 1),
        (2, "x", 1),
        (3, "x", 4),
        (3, "y", 1),
    ]
    assert events.bundles.lengths.tolist() == [1, 0, 1, 1]
    assert [len(dataset.at(time).events) for time in ("valid", "test", "now")] == [2, 3, 4]
    assert len(dataset.with_nothing_held_out().training.events) == 4


def test_the_orders_of_training_stream_from_the_tars(prepared):
    records = next(batches(prepared.streams["orders"], 99, 0, 0)).records
    events = prepared.dataset.training.events
    assert sorted(records["order"]) == [0, 1]
    assert (records["timestamp"] == events.timestamps[records["order"]]).all()
    assert (dense(records["items"]) == dense(events.items[records["order"]])).all()


def test_features_are_as_of_a_time(prepared):
    dataset = prepared.dataset
    x, y, pin = dataset.ids["item"].rows_of(["x", "y", "only for guests"])
    views = [
        dataset.training.features["item"],
        *(dataset.at(time).features["item"] for time in ("test", "now")),
    ]
    assert [view.prices[x] for view in views] == [2, 3, 4] and views[-1].prices[pin] == 1200.5
    assert {(v.titles[x].as_py(), v.categories[x].as_py(), v.costs[x]) for v in views} == {
        ("Mug", "kitchen", 0.5)
    }
    assert [view.titles[y].as_py() for view in views] == [None, "Lid", "Lid"]
    assert dataset.ids["item"].labels([x]) == ["Cup"]  # what is shown is the commonest of all
    assert dataset.at("now").features["bundle"].prices.tolist() == [7]


def test_real_features():
    folder = public_data("steam-csv")
    dataset = imported(
        **{name: folder / f"{name}.csv" for name in ("user_bundle", "bundle_item", "items", "bundles")}
    )
    (row,), features = dataset.ids["item"].rows_of(["0"]), dataset.at("now").features["item"]
    assert (features.categories[row].as_py(), features.prices[row]) == (
        "Adventure, Casual",
        pytest.approx(4.79),
    )
    assert len(dataset.ids["user"]) == 29_634  # user 0 is a person

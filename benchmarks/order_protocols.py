"""The public protocols on orders. Each gives the tables that are known, and questions that no run has seen.

With `tuning`, the questions come from validation data and the test data is not read into anything.
"""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd

RETAIL_CUT, RETAIL_TUNING_CUT = "2011-11-10", "2011-10-13"


class Questions(NamedTuple):
    asked: dict  # the arguments of `complete`
    hidden: dict  # for each cart or user, the set of items to find


class Protocol(NamedTuple):
    tables: dict
    questions: dict
    later: list = ()  # the sets of items of the later orders


def _carts(orders, users, most, rng):
    lines, hidden = [], {}
    for order, items in orders.items():
        if len(items) > 1:
            shuffled, shown = rng.permutation(sorted(items)).tolist(), min(most, len(items) // 2)
            lines += [(order, item, users.get(order)) for item in shuffled[:shown]]
            hidden[order] = set(shuffled[shown:])
    return Questions({"carts": pd.DataFrame(lines, columns=["cart", "item", "user"])}, hidden)


def online_retail(folder, seed, tuning):
    lines = pd.read_csv(folder / "online-retail/orders.csv.gz", dtype=str)
    lines = lines[lines.StockCode.str.match(r"\d")]
    cut = RETAIL_TUNING_CUT if tuning else RETAIL_CUT
    lines = lines[lines.InvoiceDate < RETAIL_CUT] if tuning else lines
    known, later = lines[lines.InvoiceDate < cut], lines[lines.InvoiceDate >= cut]
    later = later[later.Quantity.astype(int) > 0].sort_values("InvoiceDate", kind="stable")
    orders = later.groupby("InvoiceNo", sort=False).StockCode.agg(set).to_dict()
    users = later.dropna(subset="CustomerID").groupby("InvoiceNo", sort=False).CustomerID.first()
    users = users.str.removesuffix(".0")
    sold = known[known.Quantity.astype(int) > 0]
    firsts = users[users.isin(sold.CustomerID.str.removesuffix(".0"))].drop_duplicates()
    carts = _carts(orders, users.to_dict(), 5, np.random.default_rng(seed))
    titles = later[~later.StockCode.isin(sold.StockCode)].dropna(subset="Description")
    titles = titles.groupby("StockCode").Description.first().to_dict()
    new = {cart: found for cart, items in carts.hidden.items() if (found := items & titles.keys())}
    questions = {
        "cart": carts,
        "next order": Questions(
            {"users": list(firsts)}, {user: orders[order] for order, user in firsts.items()}
        ),
        "new items": Questions(carts.asked | {"titles": titles}, new),
    }
    return Protocol({"orders": known}, questions, list(orders.values()))


def tafeng(folder, seed, tuning):
    """The seed is also the fold. The users of the other parts show their last baskets too."""
    history, future, fold = (
        json.loads((folder / f"tafeng/tafeng_{name}.json").read_bytes())
        for name in ("history", "future", f"keyset_{seed % 3}")
    )
    asked, unseen = fold["val" if tuning else "test"], {*fold["val"], *fold["test"]}
    lines = [
        (user, f"{user}-{number}", str(item))
        for user in history
        for number, basket in enumerate(history[user][1:-1] + ([] if user in unseen else future[user][1:-1]))
        for item in basket
    ]
    hidden = {user: set(map(str, future[user][1])) for user in asked}
    return Protocol(
        {"orders": pd.DataFrame(lines, columns=["user", "order", "item"])},
        {"next order": Questions({"users": asked}, hidden)},
    )


def amazon_titles(folder, seed, tuning, domain):
    """The bundles are the orders. Only the 70% of training are known."""
    pairs, titles, categories = (
        pd.read_csv(folder / f"amazon-titles/{domain}/{name}.csv", dtype=str)
        for name in ("bundle_item", "item_titles", "item_categories")
    )
    pairs.columns = ["order", "item"]
    items = (
        titles.merge(categories, how="outer")
        .drop_duplicates("item ID")
        .set_axis(["item", "title", "category"], axis=1)
    )
    rng, bundles = np.random.default_rng(seed), pairs.groupby("order").item.agg(set)
    training, valid, test = np.split(
        rng.permutation(bundles.index), [len(bundles) * 7 // 10, len(bundles) * 8 // 10]
    )
    carts = _carts(bundles[valid if tuning else test].to_dict(), {}, len(items), rng)
    return Protocol({"orders": pairs[pairs.order.isin(training)], "items": items}, {"cart": carts})


def recall_and_ndcg(table, hidden, k):
    """From the table that `complete` gives, with none of bundlerec's own metrics."""
    lists = table.to_pandas().groupby(table.column_names[0]).item.agg(list)
    gains, found = 1 / np.log2(np.arange(k) + 2), []
    for name, wanted in hidden.items():
        hits = np.array([item in wanted for item in lists.get(name, [])[:k]])
        found.append((hits.sum() / len(wanted), gains[: len(hits)] @ hits / gains[: len(wanted)].sum()))
    return np.mean(found, 0)


def reach_and_lift(table, orders):
    """The share of `orders` that hold one of the bundles whole, and the bundles' median lift in them."""
    bundles = table.to_pandas().groupby("bundle").item.agg(set)
    holds = np.array([[bundle <= order for order in orders] for bundle in bundles])
    share = {item: np.mean([item in order for order in orders]) for item in set().union(*bundles)}
    expected = np.array([np.prod([share[item] for item in bundle]) for bundle in bundles])
    return holds.any(0).mean(), np.median(holds.mean(1) / expected.clip(min=1e-12))

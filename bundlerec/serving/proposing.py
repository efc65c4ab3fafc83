"""The `propose` verb: a varied shortlist of bundles for the whole shop, each with its evidence."""

import hashlib
import logging
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse as sp
import torch

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import Dataset
from bundlerec.data.features import as_written
from bundlerec.data.order_log import DAY, OrderLog, order_contents
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.data.weighted import Weighted
from bundlerec.errors import UserError
from bundlerec.models.orders.parts import OrderScorers
from bundlerec.randomness import uniform
from bundlerec.ranking.query import Query
from bundlerec.ranking.rules import Rules, rank_merits
from bundlerec.ranking.topk import chunks
from bundlerec.requests import ProposeRequest
from bundlerec.serving.completion import allowed_items
from bundlerec.serving.itemsets import Continuations, Holders, covering, grown
from bundlerec.serving.offer import known_rows, rows_of
from bundlerec.serving.output import TEXT, titled

log = logging.getLogger(__name__)

HALF_LIFE_DAYS, HELD_OUT_SHARE, REPEAT_WORTH = 28, 0.1, 0.1
TREND_HALF_LIFE_DAYS, TREND_POWER, TREND_SHRINKAGE = 7, 0.3, 2
# These bound the search: the latest orders, their best sellers, and the sets kept from each source.
SEARCHED_ORDERS, SEARCHED_ITEMS, FREQUENT_SETS, GENERATED_SETS = 200_000, 1000, 6000, 600
SPARE_SETS = 20  # to stand in for near-copies
LEAST_WEIGHT = 0.01  # of an order, against the latest


def _divided(dataset: Dataset, request: ProposeRequest) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the orders that choose the bundles, and of those that only test them."""
    events: Any = dataset.events
    orders = np.arange(len(events))
    if request.users is not None:
        orders = orders[np.isin(events.users, known_rows(dataset.ids["user"], "users", request.users))]
        if not len(orders):
            raise UserError("none of users= has an order")
    if request.history == "train":
        held = orders >= dataset.orders_of("valid").start
    else:
        held = (uniform("held out", orders) < HELD_OUT_SHARE) & (len(orders) * HELD_OUT_SHARE > 1)
    if held.all():
        raise UserError("no order is left to go by: leave out history=train")
    return orders[~held], orders[held]


@torch.no_grad()
def _probabilities(scorers: OrderScorers, sets: np.ndarray) -> np.ndarray:
    """[P, I], by the generator. It knows least of an item that never sold, so there like titles weigh in."""
    generator: Any = scorers.generator
    carts = Csr.from_padded(sets, scorers.interactions.items)
    found = generator.scores(Query.for_users(np.full(len(sets), -1), scorers.interactions, carts)).cpu().exp()
    new = carts.keep(OrderLog.of(scorers.interactions).unsold[carts.indices])
    if new.pairs:
        found *= 0.01 + scorers.signals.likeness(Weighted.ones(new), "title") ** 2
    return found.numpy()


def _generated(scorers: OrderScorers, searched: np.ndarray, shares: np.ndarray) -> Continuations:
    """By the generator's probabilities, times how well the set's weakest item sells."""

    def continuations(sets: np.ndarray) -> np.ndarray:
        groups = chunks(searched[sets], scorers.interactions.items)
        found = np.vstack([_probabilities(scorers, group)[:, searched] for group in groups])
        return found * shares[sets].min(1, keepdims=True)

    return continuations


def _within_rules(
    rules: Rules, searched: np.ndarray, size: int, continuations: Continuations
) -> Continuations:
    def permitted(sets: np.ndarray) -> np.ndarray:
        scores = continuations(sets)
        return scores * rules.permitted(sets, size - sets.shape[1] - 1, scores > 0, searched)

    return permitted if rules.limits_bundles else continuations


def _arranged(sets: np.ndarray, rules: Rules, count: int) -> np.ndarray:
    """Which of the ranked `sets` [P, size] to list. A near-copy has more than half of a bundle's items."""

    def near_copies(rows: np.ndarray) -> Csr:
        members = Csr.from_padded(sets[rows], len(rules.products)).to_scipy()
        near = Csr.from_scipy(members @ members.T > sets.shape[1] / 2)
        return near.keep(near.indices != near.row_ids())

    merits = rank_merits(len(sets)) + np.broadcast_to(rules.bonus(sets), sets.shape).mean(1)
    (rows,) = rules.arrangement(None, near_copies).columns(np.arange(len(sets))[None], merits[None], count)
    return rows[rows >= 0]


def _evidence(orders: Csr, users: np.ndarray, sets: np.ndarray) -> dict[str, Any]:
    items, local = np.unique(sets, return_inverse=True)
    holders, local = Holders(orders, items), local.reshape(sets.shape)
    found = Csr.from_scipy(holders.of(local))
    buyers = users[found.indices]
    customers = Csr.from_pairs(
        found.row_ids()[buyers >= 0], buyers[buyers >= 0], (len(sets), users.max(initial=0) + 1)
    )
    counts = found.lengths.astype(np.int64)
    return {
        "orders": counts,
        "lift": holders.lift(local, counts).round(1),
        "customers": customers.lengths.astype(np.int64),
    }


def _trends(orders: sp.csr_array, weights: np.ndarray, days: np.ndarray) -> np.ndarray:
    """[items]: above 1 for one that has lately sold faster than the `weights` say.

    A set has too few sales to show its own trend.
    """
    latest = 0.5 ** (days / TREND_HALF_LIFE_DAYS)
    expected = weights @ orders * (latest.sum() / weights.sum())
    return ((latest @ orders + TREND_SHRINKAGE) / (expected + TREND_SHRINKAGE)) ** TREND_POWER


def _chosen(
    scorers: OrderScorers,
    orders: Csr,
    days: np.ndarray,
    allowed: np.ndarray,
    include: np.ndarray,
    request: ProposeRequest,
    rules: Rules,
) -> tuple[np.ndarray, list[str]]:
    """The bundles [count, size], and the source of each. `days` are the ages of the `orders`."""
    weights = (0.5 ** (days / HALF_LIFE_DAYS) + LEAST_WEIGHT).astype(np.float32)
    sales, relevant = weights @ orders.to_scipy(), weights
    if len(include):  # their companions, and not the shop's best sellers, are worth the search
        relevant = weights * (0.001 + orders.among(np.sort(include)).lengths)
    merit = relevant @ orders.to_scipy() / weights.sum()
    generates = request.ranker == "model" and scorers.generator is not None
    if generates and len(include):
        merit = merit + _probabilities(scorers, include[None])[0]
    merit = merit * np.exp(rules.bonus(slice(None)))
    best = np.argsort(-merit * allowed, kind="stable")[
        : min(SEARCHED_ITEMS, np.count_nonzero(merit * allowed))
    ]
    searched = np.union1d(best, include)
    holders = Holders(orders, searched)
    seeds = np.searchsorted(searched, include[None] if len(include) else best[:, None])
    weighted = (sp.diags_array(weights) @ holders.by_order).tocsr()

    kits = scorers.interactions.bundle_item
    existing = {
        tuple(kit)
        for kit in kits[np.flatnonzero(kits.lengths == request.size)]
        .indices.reshape(-1, request.size)
        .tolist()
    }
    ruled = partial(_within_rules, rules, searched, request.size)
    most = max(FREQUENT_SETS, 4 * request.count)
    found = {
        "frequent set": grown(
            seeds, request.size, ruled(lambda sets: (holders.of(sets) @ weighted).toarray()), most, 6
        )
    }
    if generates:
        continuations = ruled(_generated(scorers, searched, sales[searched] + 1e-3))
        found["generator"] = grown(
            seeds[: GENERATED_SETS // 3], request.size, continuations, max(GENERATED_SETS, request.count), 3
        )
    sources: dict[tuple[int, ...], str] = {}
    for source, sets in found.items():
        for bundle in map(tuple, np.sort(searched[sets], 1).tolist()):
            if bundle not in existing:
                sources[bundle] = "both" if bundle in sources else source
    candidates, names = np.array(list(sources), int).reshape(-1, request.size), list(sources.values())
    wanted = request.count * (4 if rules.reorders else 1) + SPARE_SETS
    local = np.searchsorted(searched, candidates)
    trends = _trends(holders.by_order, weights, days)[local].prod(1)
    rows = np.fromiter(covering(holders.of(local), weights, trends, wanted, REPEAT_WORTH), int)
    rows = rows[_arranged(candidates[rows], rules, request.count)]
    return candidates[rows], [names[row] for row in rows]


def proposals(
    dataset: Dataset, scorers: OrderScorers, items: Vocabulary, request: ProposeRequest, rules: Rules
) -> pa.Table:
    include = np.unique(rows_of(items, "include", request.include))
    rows_of(items, "exclude", request.exclude)
    allowed = allowed_items(items, None, [*request.exclude, *request.unavailable])
    if len(include) >= request.size or not allowed[include].all():
        raise UserError(
            f"include= must name fewer than size={request.size} items, and none that is ruled out"
        )
    rules.check_included(include)
    allowed = allowed if rules.allowed is None else allowed & rules.allowed
    events: Any = dataset.events
    contents = order_contents(events.items, events.bundles, scorers.interactions.bundle_item)
    choosing, held = _divided(dataset, request)

    timed = OrderLog.of(scorers.interactions).timed
    latest = choosing[-SEARCHED_ORDERS:]
    days = (events.timestamps[latest].max() - events.timestamps[latest]) / DAY * timed
    sets, sources = _chosen(scorers, contents[latest], days, allowed, include, request, rules)
    if len(sets) < request.count:
        log.warning("the orders support only %d such bundles", len(sets))

    facts = {"source": pa.array(sources, TEXT)}
    mine = contents.among(used := np.unique(sets))
    local = np.searchsorted(used, sets)
    facts |= _evidence(mine[choosing], events.users[choosing], local)
    facts["price"] = as_written(scorers.interactions.features_of_items().prices[sets]).sum(1).round(2)
    facts |= {f"held_out_{name}": v for name, v in _evidence(mine[held], events.users[held], local).items()}
    bundle = np.repeat(np.arange(len(sets)), request.size)
    # Named for their items, so that a name is the same in every list and is no SKU of the shop.
    skus = np.array(items.ids_of(sets.ravel()).to_pylist(), object).reshape(sets.shape)
    names = [f"kit-{hashlib.sha256(repr(sorted(row)).encode()).hexdigest()[:8]}" for row in skus]
    columns = {
        "bundle": pa.array(names, TEXT).take(bundle),
        "position": np.tile(np.arange(1, request.size + 1, dtype=np.int32), len(sets)),
        "item": items.ids_of(sets.ravel()),
        **{name: pa.array(values, from_pandas=True).take(bundle) for name, values in facts.items()},
    }
    return pa.table(columns | titled(items, sets.ravel()))

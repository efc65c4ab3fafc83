"""`joint`'s features, its re-ranker and the index, and the baselines that count."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge

import bundlerec
from bundlerec.data.dataset import write_dataset
from bundlerec.data.generated import ShopShape, generate_shop
from bundlerec.data.interactions import Interactions
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.fitting import fitting_examples
from bundlerec.evaluation.task import Task
from bundlerec.models import HEURISTICS
from bundlerec.ranking.bundle_reranker import fold_of
from bundlerec.ranking.catalogue import Catalogue
from bundlerec.ranking.counts import COUNTS, SHRINKAGE, Counts
from bundlerec.ranking.ensemble import Ensemble
from bundlerec.ranking.features import OVERLAP_SCALE, RankingFeatures
from bundlerec.ranking.pipeline import Pipeline
from bundlerec.ranking.query import Query
from bundlerec.training.progress import Record
from tests.support import awkward_relations, curves, dense, metrics_of, sparse, weights_of
from tests.test_evaluation import WORLD, Given

RELATIONS = awkward_relations(1, users=30)
X, Y, Z = map(dense, (RELATIONS.user_bundle, RELATIONS.user_item, RELATIONS.bundle_item))
EVERYONE = np.arange(30)


def off_diagonal(matrix):
    return matrix * (1 - np.eye(len(matrix)))


@pytest.mark.parametrize("with_items", [0, 1])
def test_ease_is_a_ridge_regression_of_each_bundle_on_all_else(with_items):
    chosen = {
        f"{COUNTS}.chosen.ease": torch.tensor(2.0),
        f"{COUNTS}.chosen.ease items": torch.tensor(with_items),
    }
    sales, had = X.sum(0), np.hstack([X, 0.5 * with_items * Y])
    ridge = Ridge(2 * sales[sales > 0].mean(), fit_intercept=False)
    expected = [ridge.fit(others := np.delete(had, b, 1), X[:, b]).predict(others) for b in range(len(Z))]
    for tensors in (chosen, Counts(RELATIONS, chosen).tensors()):
        found = HEURISTICS["ease"](Counts(RELATIONS, tensors)).scores(Query.for_users(EVERYONE, RELATIONS))
        np.testing.assert_allclose(found, np.transpose(expected), atol=1e-5)


@pytest.mark.parametrize("power", [0, 0.5])
def test_itemknn(power):
    sales = X.sum(0) + SHRINKAGE
    found = HEURISTICS["itemknn"](Counts(RELATIONS, {}), power).scores(Query.for_users(EVERYONE, RELATIONS))
    np.testing.assert_allclose(
        found, X @ (off_diagonal(X.T @ X) / np.outer(sales ** (1 - power), sales**power)), atol=1e-5
    )


def test_ranking_features_of_any_candidates():
    had, sizes, sales = Y + X @ Z > 0, Z.sum(1).clip(min=1), X.sum(0)
    others = [(np.arange(len(Z)) != bundle) & (sales > 0) for bundle in range(len(Z))]
    related = (
        np.array([Z[b] @ np.log1p(sales[o] @ Z[o] / Z[o].sum(0).clip(min=1)) for b, o in enumerate(others)])
        / sizes
    )
    buyers = off_diagonal(X.T @ X) / np.sqrt(np.outer(sales + SHRINKAGE, sales + SHRINKAGE))
    rare = Z * np.log((len(Z) + 1) / Z.sum(0).clip(min=1))
    rare /= np.linalg.norm(rare, axis=1, keepdims=True).clip(min=1e-9)
    weighted = X / (sales + SHRINKAGE) ** 0.25
    weighted /= np.linalg.norm(weighted, axis=1, keepdims=True).clip(min=1e-9)
    alike = off_diagonal(weighted @ weighted.T) ** 3
    alike /= alike.sum(1, keepdims=True) + 0.01
    expected = {
        "rare items had alone": OVERLAP_SCALE * Y / np.sqrt(Y.sum(0).clip(min=1)) @ Z.T / np.sqrt(sizes),
        "cosine of all items had": OVERLAP_SCALE
        * had
        @ Z.T
        / np.sqrt(sizes * had.sum(1, keepdims=True).clip(min=1)),
        "sales of related bundles": np.tile(related - related.mean(), (30, 1)),
        "share of items had": had @ Z.T / sizes,
        "shared buyers, sum": X @ buyers / np.sqrt(X.sum(1, keepdims=True) + 1),
        "shared buyers, largest": (X[:, :, None] * buyers).max(1),
        "shared items, largest": (X[:, :, None] * off_diagonal(rare @ rare.T)).max(1),
        "bundles of like users": np.log1p(500 * (alike * (alike > 0.001)) @ X),
        "had": X,
    }
    features, ids = RankingFeatures(Counts(RELATIONS, {})), np.array([0, 2, 3, 5, 7])
    columns = np.random.default_rng(0).integers(5, size=(30, 4))
    found = dict(
        zip(features.names, features(Query.for_users(EVERYONE, RELATIONS), ids, columns), strict=True)
    )
    for name, values in expected.items():
        np.testing.assert_allclose(
            found[name], np.take_along_axis(values, ids[columns], 1), atol=1e-4, err_msg=name
        )


def test_stored_counts_take_in_new_bundles():
    larger = RELATIONS.with_bundles(sparse(Z[[3]]))
    counts = Counts(larger, Counts(RELATIONS, {}).tensors())
    assert counts.by_contents[8, 3] == counts.by_contents[3, 8] == pytest.approx(1)
    assert counts.ease.of_bundles.shape == counts.by_buyers.shape == (9, 9)


def planted(taste, users=3000, bundles=60):
    """Heads of noise, and purchases that follow `taste` of them."""
    rng = np.random.default_rng(0)
    heads = {name: Given(rng.normal(size=(users, bundles))) for name in ("strong", "weak", "noise")}
    heads["weak"].serves_unseen_users = False
    (sold := np.zeros((users, bundles)))[0] = 1
    truth = taste(*(head.matrix.numpy() for head in heads.values()))
    bought = sparse(np.eye(bundles)[(truth + rng.gumbel(size=truth.shape)).argmax(1)])
    relations = Interactions.build(sparse(sold), sparse(np.ones((users, 1))), sparse(np.ones((bundles, 1))))
    ensemble = Ensemble(heads, Counts(relations, {}), {})
    return ensemble, Task(relations, bought)


def fitted(ensemble, task, **options):
    ensemble.reranker.fit(fitting_examples([ensemble], task, WORLD)[0], **options)
    return ensemble.reranker.folds


def test_a_linear_taste_gets_its_weights_and_no_trees():
    ensemble, task = planted(lambda strong, weak, _: 1.5 * strong + 0.5 * weak)
    for (seen, unseen), trees in fitted(ensemble, task):
        assert seen[0, :3].tolist() == pytest.approx([1.5, 0.5, 0], abs=0.15) and trees is None
        assert unseen[0, 0] > 1 and not unseen[:, 1].any()
    assert not any(fold.weights[..., 0].any() for fold in fitted(ensemble, task, trees=False, without=0))


def test_a_curved_taste_gets_trees_and_no_user_is_judged_by_a_fit_on_them():
    ensemble, task = planted(lambda strong, *_: -2 * strong**2)
    users = np.flatnonzero(fold_of(np.arange(3000)) == 0)[1:200]

    def scores(scorer):
        pipeline = Pipeline(scorer, Catalogue.of_bundles(task.interactions))
        return pipeline.final_scores(Query.for_users(users, task.interactions)).numpy()

    assert all(fold.trees for fold in fitted(ensemble, task))
    assert (
        np.corrcoef(scores(ensemble).ravel(), -(ensemble.heads["strong"].matrix[users].ravel() ** 2))[0, 1]
        > 0.6
    )

    fitted(ensemble, task, trees=False)
    served, judged, changed = scores(ensemble), scores(ensemble.out_of_fold()), dense(task.ground_truth)
    changed[users] = np.roll(changed[users], 1, 1)
    fitted(ensemble, task._replace(ground_truth=sparse(changed)), trees=False)
    assert (scores(ensemble.out_of_fold()) == judged).all() and (scores(ensemble) != served).any()


@pytest.fixture(scope="module")
def joint(data, tmp_path_factory):
    bundlerec.train(data=data, out=(folder := tmp_path_factory.mktemp("joint")), device="cpu")
    return folder


def test_joint_trains_every_head_and_reports_each(cli, joint):
    results = bundlerec.evaluate(joint)
    for head in ("pooled", "bridge", "bgcn"):
        assert any(tag.startswith(f"loss/{head}/") for tag in curves(joint))
        for row in (f"{head} alone", f"without {head}"):
            assert (
                results["heads"][row]["recall@20"] > results["baselines"]["popularity"]["test"]["recall@20"]
            )
    assert "without bgcn" in cli("evaluate", f"run={joint}")[1]
    assert bundlerec.generate(joint, size=3).num_rows == 3 * 301


def test_each_head_stops_on_its_own_and_keeps_its_best_weights(joint, shop, tmp_path):
    curve, model, best = metrics_of(joint)["curve"], bundlerec.load(joint, "cpu"), {}
    assert len({epoch["phase"] for epoch in curve}) > 1
    evaluator = Evaluator(Task(shop.interactions, shop.held_out["valid"]), WORLD)
    for name, head in model.scorer.heads.items():
        scores, found = (
            [e["head_scores"][name] for e in curve if name in e["head_scores"]],
            evaluator.measure(head),
        )
        assert found["recall@20"] + found["ndcg@20"] == pytest.approx(max(scores))
        best[name] = np.argmax(scores) + 1
    bundlerec.refit(run=joint, out=tmp_path)
    steps = {name: max(len(v) for tag, v in curves(tmp_path).items() if f"/{name}/" in tag) for name in best}
    assert len({steps[name] / best[name] for name in best}) == 1


def test_a_score_does_not_depend_on_the_other_candidates(joint):
    model = bundlerec.load(joint)
    user = model.dataset.ids["user"].ids[3].as_py()
    row = model.recommend([user], 9).to_pylist()[-1]
    assert model.recommend([user], allow=[row["bundle"]])["score"].to_pylist() == [
        pytest.approx(row["score"], abs=1e-4)
    ]


def test_gains_within_the_noise_end_a_run_unless_they_add_up():
    def stale(scores):
        record = Record()
        return [
            (record.add(epoch, score, 0.01), record.stale_epochs)[1] for epoch, score in enumerate(scores)
        ], record

    assert stale([0.5, 0.504, 0.508, 0.512])[0] == [0, 1, 2, 0]
    epochs, record = stale([0.5, 0.501, 0.502, 0.4])
    assert (epochs, record.best_epoch) == ([0, 1, 2, 3], 2)


def test_a_kit_that_has_stopped_selling_fades_and_regulars_get_their_own(tmp_path):
    rng, lines = np.random.default_rng(0), []
    for day in range(300):  # each kit but the regulars' own is in fashion for 100 days
        for user in rng.integers(150, size=8):
            kit = f"own{user % 15}" if rng.random() < 0.5 else f"fad{day // 10 + rng.integers(10)}"
            lines.append((f"u{user}", kit, pd.Timestamp("2026-01-01") + pd.Timedelta(days=day)))
    orders = pd.DataFrame(lines, columns=["customer", "sku", "date"])
    catalogue = pd.DataFrame(
        [(kit, f"{kit}-{n}") for kit in set(orders.sku) for n in (0, 1)], columns=["bundle", "item"]
    )
    bundlerec.import_data(orders=orders, bundle_item=catalogue.sort_values("item"), out=tmp_path / "data")
    metrics = bundlerec.train(
        "orders.enabled=false", "model.dim=16", data=tmp_path / "data", out=tmp_path / "run"
    )
    assert metrics["test"]["ndcg@20"] > metrics["baselines"]["buy_again"]["test"]["ndcg@20"]
    rows = bundlerec.recommend(tmp_path / "run", k=5).to_pandas()
    firsts = rows[rows["rank"] == 1]
    assert (firsts.bundle == "own" + (firsts.user.str[1:].astype(int) % 15).astype(str)).mean() > 0.9
    assert rows.bundle.isin([f"fad{n}" for n in range(20)]).mean() < 0.05
    again = bundlerec.recommend(tmp_path / "run", users=["u3"], k=99, ranker="buy_again")[
        "bundle"
    ].to_pylist()
    assert set(again[: len(own := set(orders[orders.customer == "u3"].sku))]) == own


@pytest.mark.parametrize("name", ["pooled", "joint"])
def test_the_index_finds_the_exact_lists_and_fills_them_under_any_filter(name, tmp_path, monkeypatch):
    monkeypatch.setattr("bundlerec.ranking.index.FEW_ALLOWED", 100)
    shop = generate_shop(ShopShape(400, 3000, 500, 6000, 2000, 3))
    settings = {"model": name, "epochs": 2, "index": True, "model.dim": 8}
    bundlerec.train(**settings, data=write_dataset(shop, tmp_path / "data"), out=tmp_path / "run")
    model, users = bundlerec.load(tmp_path / "run"), [*range(60), "stranger"]
    assert model.scorer.index is not None
    for request in ({}, {"allow": range(0, 3000, 100), "k": 25}, {"deny": range(0, 3000, 2)}, {"k": 2990}):
        quick, exact = (
            model.recommend(users, **request, spread=False, exact=e).to_pandas() for e in (False, True)
        )
        both = quick.merge(exact, on=["user", "bundle"])
        assert len(quick) == len(exact) and len(both) > 0.8 * len(exact)
        np.testing.assert_allclose(both.score_x, both.score_y, atol=1e-3)
    assert model.recommend([1], new_bundles={"new": [1, 2]}, allow=["new"])["bundle"].to_pylist() == ["new"]


@pytest.mark.parametrize("name", ["popularity", "ease"])
def test_a_refit_stores_ease_only_if_it_ranks_by_it(name, data, tmp_path):
    bundlerec.train(model=name, data=data, out=tmp_path / "run")
    bundlerec.refit(run=tmp_path / "run", out=tmp_path / "live")
    assert ("bundle_counts.ease.data" in weights_of(tmp_path / "live")) == (name == "ease")
    assert bundlerec.recommend(tmp_path / "live", k=5, diversity=1.0).num_rows == 5 * 301


def test_inspect_leaves_out_the_slow_baselines_on_a_large_catalogue(data, monkeypatch):
    every = bundlerec.inspect(data=data)["baselines"]
    monkeypatch.setattr("bundlerec.evaluation.inspection.QUICK_UP_TO", 10)
    assert every.pop("ease") and every.pop("itemknn")
    assert bundlerec.inspect(data=data)["baselines"] == every

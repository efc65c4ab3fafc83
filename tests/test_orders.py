"""Learning from plain orders, on a small shop whose sets of items are planted."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import torch

import bundlerec
from bundlerec import UserError
from tests.support import metrics_of, need, weights_of

THEMES = ("tea", "garden", "party", "bath", "desk", "winter")
NOUNS = ("pot", "tray", "box", "sign", "lamp", "bag", "jar", "mat")
BRIEF = {"epochs": 3, "orders.trees": 10, "orders.word_rows": 256, "parallel.workers": 0}


def order_lines(seed=0, orders=900):
    """An order is of one theme, mostly its customer's own. The first three items of a theme sell together."""
    rng, lines = np.random.default_rng(seed), []
    for order in range(orders):
        customer = rng.integers(1, 120)
        theme = THEMES[customer % 6 if rng.random() < 0.8 else rng.integers(6)]
        chosen = {*rng.choice(8, 2), *(range(3) if rng.random() < 0.5 else ())}
        day = pd.Timestamp("2026-01-01") + pd.Timedelta(hours=5 * (order // 2))  # two orders share each time
        buyer = f"c{customer}" if order % 4 else None
        lines += [(f"o{order}", buyer, f"{theme}{n}", day, f"{theme} {NOUNS[n]}", 1.0 + n) for n in chosen]
    return pd.DataFrame(lines, columns=["order", "customer", "sku", "date", "title", "price"])


LINES = order_lines()
ORDERS = LINES.groupby("order").sku.agg(set)


def trained(folder, lines=LINES, tables=None, **settings):
    bundlerec.import_data(orders=lines, **tables or {}, out=folder / "data")
    bundlerec.train(**BRIEF | settings, data=folder / "data", out=folder / "run")
    return bundlerec.load(folder / "run")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trained(path := tmp_path_factory.mktemp("orders"))
    return path


@pytest.fixture(scope="module")
def model(folder):
    return bundlerec.load(folder / "run")


def items(table):
    return table["item"].to_pylist()


def bundles(table):
    return table.to_pandas().groupby("bundle", sort=False).item.agg(frozenset)


def test_every_table_has_the_baselines_and_evaluate_repeats_them(folder, model, cli):
    metrics = metrics_of(folder / "run")
    assert model.evaluate()["orders"] == metrics["orders"]
    for found in metrics["orders"].values():
        recall = {name: of["test"]["recall@10"] for name, of in found["rankers"].items()}
        assert {"buy again", "co-purchase", "association rules", "ease", "without generator"} < recall.keys()
        assert min(recall["model"], recall["generator alone"]) > 2 * recall["best sellers"]
    assert "association rules" in cli("evaluate", f"run={folder}/run")[1]
    assert cli("inspect", f"data={folder}/data")[0] == 0
    assert bundlerec.compare([folder / "run"], "recall@10")[0]["mean"] == pytest.approx(
        metrics["test"]["recall@10"]
    )
    page = (folder / "run/report.html").read_text()
    assert "Bundles to create" in page and f"{metrics['test']['recall@10']:.4f}" in page


def test_check_fails_when_a_baseline_wins(folder, tmp_path):
    shutil.copytree(folder / "run", run := tmp_path / "run")
    for best, reasons in (("model", 0), ("ease", 2)):
        metrics = metrics_of(run)
        for found in metrics["orders"].values():
            found["best_on_validation"] = best
        (run / "metrics.json").write_text(json.dumps(metrics))
        assert len(bundlerec.check(run, against=run)) == reasons


def test_a_cart_is_completed_in_its_theme_and_by_the_rules(model):
    found = model.complete(["tea0", "no such sku"], k=5)
    assert found.column_names == ["cart", "rank", "item", "score", "source", "title"]
    assert found == model.complete(["tea0"], k=5) and set(items(found)[:2]) == {"tea1", "tea2"}
    everything = items(model.complete(["tea0"], k=99, deny=["tea1"], unavailable=["tea2", "gone"]))
    assert sorted(everything) == sorted(set(LINES.sku) - {"tea0", "tea1", "tea2"})
    assert items(model.complete(["tea0"], allow=["bath1"])) == ["bath1"]
    assert set(model.complete(["no such sku"])["source"].to_pylist()) == {"fallback"}


def test_repeats_are_offered_because_this_shop_has_them(model):
    had = set(LINES.sku[LINES.customer == "c6"])
    found = model.complete(users=["c6", "stranger"], k=3).to_pandas()
    assert list(found.source) == ["model"] * 3 + ["fallback"] * 3 and set(found.item[:3]) <= had
    assert not had & set(items(model.complete(users=["c6"], k=99, repeats=False)))


def test_a_table_of_carts_equals_the_carts_one_by_one(model, tmp_path, cli, folder):
    (file := tmp_path / "carts.csv").write_bytes(
        b"\xef\xbb\xbfcart;item;user\r\nb;tea0;c6\r\na;bath3;\r\nb;desk1;\r\nc;unknown;\r\n"
    )
    assert cli("complete", f"run={folder}/run", f"carts={file}", "k=3", f"out={tmp_path}/o.csv")[0] == 0
    found = pd.read_csv(tmp_path / "o.csv")
    alone = [
        model.complete(["tea0", "desk1"], ["c6"], 3),
        model.complete(["bath3"], k=3),
        model.complete([], k=3),
    ]
    assert list(found.cart) == [*"bbbaaaccc"] and list(found.item) == [i for one in alone for i in items(one)]
    with pytest.raises(UserError, match="was kept"):
        model.complete(["tea0"], k=3, out=tmp_path / "o.csv", max_drop=0.2)
    for text, message in {
        "cart,item,user\na,tea0,c1\na,tea1,c2": "more than one user",
        "item\ntea0": "no cart",
    }.items():
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            model.complete(carts=file)


def test_a_product_known_only_by_its_title(model, cli, folder):
    new = {"titles": {"new": "Garden pot, large"}}
    assert all(item.startswith("garden") for item in items(model.complete(["new"], k=3, **new)))
    assert "new" in items(model.complete(["garden0"], k=12, **new))
    proposed = bundles(model.propose(3, include=["new"], **new))
    assert len(proposed) == 3 and all("new" in bundle for bundle in proposed)
    assert all(item.startswith("garden") for item in proposed.iloc[0] - {"new"})
    kits = model.recommend(["c6", "c7"], 1, titles={"T": "A tea set", "G": "Garden set"})
    assert kits["bundle"].to_pylist() == ["T", "G"]
    assert "garden" in cli("complete", f"run={folder}/run", "items=[new]", "titles={new: garden pot}")[1]


def test_proposals_are_varied_and_their_evidence_is_counted_from_the_orders(model):
    assert set(bundles(model.propose(6))) == {frozenset(f"{theme}{n}" for n in range(3)) for theme in THEMES}
    table = model.propose(12, history="train")
    cut = pd.Timestamp(model.dataset.split.valid_from).tz_localize(None)
    facts, about = table.to_pandas().groupby("bundle").first(), LINES.groupby("order").first()
    for prefix, orders in (("", ORDERS[about.date < cut]), ("held_out_", ORDERS[about.date >= cut])):
        for name, bundle in bundles(table).items():
            holders = orders.index[[bundle <= order for order in orders]]
            chance = np.prod([np.mean([item in order for order in orders]) for item in bundle])
            assert facts[f"{prefix}orders"][name] == len(holders)
            assert facts[f"{prefix}customers"][name] == about.customer[holders].nunique()
            assert facts[f"{prefix}lift"][name] == pytest.approx(
                len(holders) / len(orders) / chance, abs=0.06
            )
            assert facts.price[name] == sum(1 + int(item[-1]) for item in bundle)


def test_of_two_sets_that_sold_alike_the_rising_one_is_proposed(tmp_path):
    # With weights that halve in 28 days, the older orders count for a little more.
    days = {"fading": [-14] * 64, "rising": [0] * 40, "steady": range(-60, 0, 2)}
    lines = [
        (f"{name}{order}", f"{name}{n}", pd.Timestamp("2026-06-01") + pd.Timedelta(days=day, minutes=order))
        for name in days
        for order, day in enumerate(days[name])
        for n in range(3)
    ]
    model = trained(
        tmp_path, pd.DataFrame(lines, columns=["order", "sku", "date"]), epochs=1, min_valid_users=1
    )
    assert items(model.propose(1, 3)) == ["rising0", "rising1", "rising2"]


def test_proposals_keep_to_their_rules_and_go_back_in_as_new_bundles(model, folder, tmp_path, cli):
    assert items(model.propose(1, 2, users=["c6", "c12", "c18"]))[0].startswith("tea")
    found = bundles(model.propose(4, 4, include=["bath0"], exclude=["bath1"]))
    assert len(set(found)) == 4 and all(len(b) == 4 and "bath0" in b and "bath1" not in b for b in found)
    for _ in range(2):  # it may replace its own table
        model.propose(6, out=tmp_path / "kits.csv")
    out = cli("recommend", f"run={folder}/run", f"new_bundles={tmp_path}/kits.csv", "users=[c6]", "k=1")[1]
    assert pd.read_csv(tmp_path / "kits.csv").set_index("item").bundle["tea0"] in out
    for ask, message in ((model.recommend, "has no bundles"), (model.generate, "use propose")):
        with pytest.raises(UserError, match=message):
            ask()


def test_a_refit_keeps_the_trees_as_text(folder, tmp_path):
    bundlerec.refit(run=folder / "run", out=tmp_path / "live", **{"parallel.workers": 0})
    source, live = (
        run / "model/orders.now.reranker.trees.txt" for run in (folder / "run", tmp_path / "live")
    )
    assert source.read_text() == live.read_text() and live.read_text().startswith("tree\n")
    assert set(items(bundlerec.complete(tmp_path / "live", items=["tea0"], k=2))) == {"tea1", "tea2"}


def test_a_lost_model_is_rebuilt_from_the_generators_checkpoint(folder, tmp_path):
    shutil.copytree(folder / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    bundlerec.train(**BRIEF, data=folder / "data", out=tmp_path / "run")
    torch.testing.assert_close(weights_of(tmp_path / "run"), weights_of(folder / "run"), rtol=0, atol=0)


@pytest.mark.parametrize("missing", [["customer"], ["date"], ["customer", "date", "title", "price"]], ids=str)
def test_it_does_without_columns(missing, tmp_path):
    model = trained(tmp_path, LINES.drop(columns=missing))
    assert set(items(model.complete(["tea0"], k=2))) == {"tea1", "tea2"}
    assert len(bundles(model.propose(3))) == 3


def test_an_order_of_ten_thousand_lines_does_no_harm(tmp_path):
    huge = LINES.iloc[[500] * 10_000].assign(
        sku=[*LINES.sku.unique(), *map(str, range(10_000 - 48))], title=None
    )
    model = trained(tmp_path, pd.concat([LINES, huge]), epochs=2)
    assert set(items(model.complete(["tea0"], k=2))) == {"tea1", "tea2"}
    assert all(len({item[:-1] for item in bundle}) == 1 for bundle in bundles(model.propose(6)))


def test_a_shop_with_kits_gets_all_four_verbs_and_its_own_vectors(tmp_path):
    kits = pd.DataFrame([(f"K-{t}", f"{t}{n}") for t in THEMES for n in range(3)], columns=["bundle", "item"])
    sold = LINES[LINES.sku.str.endswith("7")]
    lines = pd.concat([LINES, sold.assign(sku="K-" + sold.sku.str[:-1], title="kit")])
    vectors = [(sku, [float(sku[:-1] == theme) for theme in THEMES]) for sku in LINES.sku.unique()]
    pd.DataFrame(vectors, columns=["item", "vector"]).to_parquet(tmp_path / "vectors.parquet")
    tables = {"bundle_item": kits, "vectors": tmp_path / "vectors.parquet"}
    model = trained(tmp_path, lines, tables, min_valid_users=5)
    assert len(model.recommend(["c6"], 99)) == 6  # the kits that they had too, since kits are bought again
    assert len(model.generate(["c6"], size=3)) == 3
    assert set(items(model.complete(["K-tea"], k=3))) < {f"tea{n}" for n in range(3, 8)}
    assert not set(bundles(model.propose(30))) & set(kits.groupby("bundle").item.agg(frozenset))
    assert "orders.generator.network.projection.weight" in weights_of(tmp_path / "run")


def test_what_cannot_be_learned_is_refused(folder, run, tmp_path):
    with pytest.raises(UserError, match="no bundles for model=pooled"):
        bundlerec.train(model="pooled", data=folder / "data", out=tmp_path / "pooled")
    with pytest.raises(UserError, match="validation has only"):
        trained(tmp_path, order_lines(orders=60))
    with pytest.raises(UserError, match="has not learned from orders"):
        bundlerec.complete(run)


@pytest.mark.slow
def test_a_text_encoder_in_a_folder_gives_vectors_to_old_and_new_products(tmp_path):
    need(find_spec("sentence_transformers"), "needs the extra text")
    from sentence_transformers import SentenceTransformer, models

    SentenceTransformer(modules=[models.BoW([*THEMES, *NOUNS])]).save(str(tmp_path / "encoder"))
    model = trained(tmp_path, tables={"text_encoder": str(tmp_path / "encoder")})
    vectors, rows = (
        model.dataset.features["item"].vectors,
        model.dataset.ids["item"].rows_of(["tea0", "tea1", "bath2"]),
    )
    np.testing.assert_allclose(vectors[rows] @ vectors[rows[0]], [1, 0.5, 0], atol=1e-6)
    assert all(
        item.startswith("bath") for item in items(model.complete(["new"], k=3, titles={"new": "bath"}))
    )

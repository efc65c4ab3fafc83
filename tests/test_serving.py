import csv
import gc
import json
import shutil
import weakref
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import bundlerec
from bundlerec import UserError
from bundlerec.data.dataset import write_dataset
from bundlerec.data.interactions import Interactions
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.ranking.topk import MAX_USERS, chunks
from tests.support import dense, flip_a_bit, sparse

ODD_IDS = ["007", "7", "=1+1", "@x", "-3", "-a", 'a,"b"', "客户", "NA", "1_0"]


def as_matrix(table, shop):
    matrix = np.zeros((shop.interactions.users, shop.interactions.bundles))
    matrix[tuple(shop.ids[kind].rows_of(table[kind].to_pylist()) for kind in ("user", "bundle"))] = 1
    return matrix


@pytest.fixture(scope="module")
def odd_run(shop, tmp_path_factory):
    """Odd user ids, of which the first has no training history."""
    folder, relations = tmp_path_factory.mktemp("odd"), shop.interactions
    x, y = dense(relations.user_bundle), dense(relations.user_item)
    x[0] = y[0] = 0
    users = Vocabulary([*ODD_IDS, *(f"u{n}" for n in range(len(ODD_IDS), relations.users))])
    odd = replace(
        shop,
        interactions=Interactions.build(sparse(x), sparse(y), relations.bundle_item),
        ids=shop.ids | {"user": users},
    )
    bundlerec.train(model="bgcn", data=write_dataset(odd, folder / "data"), out=folder / "run", epochs=1)
    return folder / "run"


def test_recommendations_are_the_best_inner_products(run, shop):
    vectors = load_file(run / "model/weights.safetensors")
    has = sum(map(dense, (shop.interactions.user_bundle, *shop.held_out.values())))
    scores = (vectors["users"] @ vectors["bundles"].T - 1e9 * has)[5]
    names = shop.ids["bundle"].ids.to_pylist()
    user = shop.ids["user"].ids[5].as_py()
    assert bundlerec.load(run).recommend([user], k=3).to_pylist() == [
        {
            "user": user,
            "rank": rank,
            "bundle": names[b],
            "score": pytest.approx(scores[b], rel=1e-5),
            "source": "model",
        }
        for rank, b in enumerate(np.argsort(-scores)[:3], 1)
    ]


def test_by_default_a_user_is_offered_every_bundle_but_their_own(run, shop):
    has = sum(map(dense, (shop.interactions.user_bundle, *shop.held_out.values())))
    assert (as_matrix(bundlerec.recommend(run, k=10**4), shop) == 1 - has).all()


def test_training_history_gives_the_lists_that_were_evaluated(run, shop):
    truth = dense(shop.held_out["test"])
    hits = truth * as_matrix(bundlerec.recommend(run, history="train"), shop)
    recall = (hits.sum(1)[truth.any(1)] / truth.sum(1)[truth.any(1)]).mean()
    assert recall == pytest.approx(json.loads((run / "metrics.json").read_text())["test"]["recall@20"])


def test_the_model_folder_is_valid_alone(run, tmp_path):
    copy = shutil.copytree(run / "model", tmp_path / "elsewhere")
    assert bundlerec.recommend(copy) == bundlerec.recommend(run)
    flip_a_bit(copy / "weights.safetensors")
    with pytest.raises(UserError, match=r"weights\.safetensors was altered"):
        bundlerec.load(copy)


def test_unknown_users_and_users_with_no_history_get_popular_bundles(odd_run):
    model = bundlerec.load(odd_run)
    table = model.recommend(["007", "stranger", 7], k=5, history="train").to_pydict()
    assert table["user"] == ["007"] * 5 + ["stranger"] * 5 + ["7"] * 5
    assert table["source"] == ["fallback"] * 10 + ["model"] * 5
    assert (
        table["score"][:10]
        == sorted(dense(model.dataset.interactions.user_bundle).sum(0), reverse=True)[:5] * 2
    )
    assert model.recommend([]).num_rows == 0


@pytest.mark.parametrize("name", ["popularity", "overlap"])
def test_rules_train_and_serve(data, tmp_path, name):
    metrics = bundlerec.train(model=name, data=data, out=tmp_path)
    assert metrics["test"] == metrics["baselines"][name]["test"] == bundlerec.evaluate(tmp_path)["test"]
    assert bundlerec.recommend(tmp_path, k=2).num_rows == 2 * 301


def test_every_format_holds_the_same_table_and_csv_holds_no_formula(odd_run, tmp_path):
    model = bundlerec.load(odd_run)
    expected = model.recommend(ODD_IDS, k=1).to_pylist()
    for suffix in ("csv", "jsonl", "parquet"):
        model.recommend(ODD_IDS, k=1, out=tmp_path / f"new/top.{suffix}")
    assert [row["user"] for row in expected] == ODD_IDS
    assert pq.read_table(tmp_path / "new/top.parquet").to_pylist() == expected
    assert [json.loads(line) for line in (tmp_path / "new/top.jsonl").read_bytes().splitlines()] == expected
    header, *rows = csv.reader((tmp_path / "new/top.csv").read_text("utf-8").splitlines())
    assert header == ["user", "rank", "bundle", "score", "source"]
    assert [row[0] for row in rows] == ["007", "7", "'=1+1", "'@x", "-3", "'-a", *ODD_IDS[6:]]
    assert [float(row[3]) for row in rows] == pytest.approx([row["score"] for row in expected])


def test_ids_on_the_command_line_stay_text(cli, odd_run):
    status, out, _ = cli("recommend", f"run={odd_run}", "users=[007, 7,1_0,客户,'a,\"b\"']", "k=1")
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()] == ["user", "007", "7", "1_0", "客户", 'a,"b"']


def test_a_failed_write_keeps_the_old_file(run, tmp_path):
    def users():
        yield "a"
        raise RuntimeError("cut short")

    (tmp_path / "top.csv").write_text("yesterday")
    with pytest.raises(RuntimeError, match="cut short"):
        bundlerec.recommend(run, users=users(), out=tmp_path / "top.csv")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["yesterday"]


def test_a_dropped_model_is_freed_at_once(run):
    model = bundlerec.load(run)
    model.recommend(k=1)
    weights = weakref.ref(model.scorer.vectors("bundle")._base)
    gc.disable()
    try:
        del model
        assert weights() is None
    finally:
        gc.enable()


def test_a_chunk_of_users_is_bounded_however_small_the_catalogue():
    assert max(map(len, chunks(np.arange(10**6), 30))) == MAX_USERS <= 8192

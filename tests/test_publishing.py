"""A mistake never reaches the published table, and never costs a file."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

import bundlerec
from bundlerec import UserError
from bundlerec.data.prepared import PreparedDataset
from tests.support import (
    BUNDLEREC,
    assert_same_run,
    dense,
    flip_a_bit,
    metrics_of,
    run_process,
    snapshot,
    weights_of,
)

CATALOGUE = pd.DataFrame(
    [(900 + k, 5000 + k + n) for k in range(20) for n in range(2)], columns=["kit", "sku"]
)


def train_on(orders, folder, model="overlap"):
    bundlerec.import_data(orders=orders, bundle_item=CATALOGUE, out=folder / "data")
    bundlerec.train(model=model, data=folder / "data", out=folder / "run", min_valid_users=1)
    return folder / "run"


@pytest.fixture(scope="module")
def orders():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "customer": [f"é{n}" for n in rng.integers(80, size=600)],
            "sku": 900 + (rng.random(600) ** 3 * 20).astype(int),
            "date": pd.date_range("2026-01-01", periods=600, freq="9h"),
        }
    )


@pytest.fixture(scope="module")
def night(orders, tmp_path_factory):
    return train_on(orders, tmp_path_factory.mktemp("night"))


def offered(run, **request):
    return set(bundlerec.recommend(run, k=99, repeats=True, **request)["bundle"].to_pylist())


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_an_empty_or_halved_table_does_not_replace_yesterdays(night, tmp_path, suffix):
    out, model = tmp_path / f"top.{suffix}", bundlerec.load(night)
    model.recommend(k=6, out=out)
    before = out.read_bytes()
    for request in (
        {"allow": []},
        {"allow": ["x"]},
        {"deny": CATALOGUE["kit"]},
        {"allow": [918], "max_drop": 0.2},
    ):
        with pytest.raises(UserError, match=r"nothing to offer|was kept"):
            model.recommend(k=6, out=out, **request)
    assert snapshot(tmp_path).keys() == {out} and out.read_bytes() == before
    model.recommend(k=2, out=out, max_drop=0.2)  # a shorter list is no loss
    assert out.read_bytes() != before


def test_out_replaces_only_a_table_of_its_own_and_keeps_its_mode(night, orders, tmp_path):
    orders.to_csv(tmp_path / "orders.csv")
    orders.to_parquet(tmp_path / "orders.parquet")
    orders.to_json(tmp_path / "orders.jsonl", orient="records", lines=True, date_format="iso")
    (tmp_path / "link.parquet").symlink_to(night / "model/users.parquet")
    before = snapshot(tmp_path), snapshot(night.parent)
    for out in [*tmp_path.iterdir(), night / "model/new.csv", night.parent / "data/items.parquet"]:
        with pytest.raises(UserError, match=r"no table that bundlerec wrote|is inside the"):
            bundlerec.recommend(night, out=out)
    assert (snapshot(tmp_path), snapshot(night.parent)) == before

    bundlerec.recommend(night, k=1, out=(out := tmp_path / "top.csv"))
    out.chmod(0o600)
    (tmp_path / "live.csv").symlink_to(out)
    bundlerec.recommend(night, k=2, out=tmp_path / "live.csv")
    assert (out.stat().st_mode & 0o777, len(out.read_bytes().splitlines())) == (0o600, 1 + 2 * 80)


def test_a_key_given_twice_loses_nothing(cli, night, data, tmp_path):
    _, out, _ = cli("recommend", f"run={night}", "users=x", "deny=[900]", "deny=[901]")
    assert {line.split()[2] for line in out.splitlines()[1:]} == {str(kit) for kit in range(902, 920)}
    for words in (
        ["recommend", f"run={night}", "allow=[900]", "allow=[901]"],
        ["recommend", f"run={night}", "new_bundles={a: [5000], a: [5001]}"],
        ["train", f"data={data}", f"out={tmp_path}", "seed=1", "seed=2"],
    ):
        status, _, err = cli(*words)
        assert status == 2 and "given twice" in err


@pytest.mark.parametrize(
    "request_",
    [
        *(
            {"deny": ids}
            for ids in (["900 "], ["900.0"], [900.0], 900.0, torch.tensor([900]), ['"900"'], ["0900"])
        ),
        *({"unavailable": ids} for ids in ([" 5000"], np.array([5000.0]), pd.Series([5000]), ["900"])),
        {"deny": [torch.tensor(5000)]},
    ],
    ids=str,
)
def test_a_near_miss_still_excludes(night, request_):
    assert offered(night, **request_) == {str(kit) for kit in range(901, 920)}


def test_where_kinds_are_numbered_apart_an_item_is_not_the_bundle_of_that_number(files, tmp_path):
    bundlerec.train(model="popularity", data=files, out=tmp_path / "run")
    holders = dense(bundlerec.load(tmp_path / "run").dataset.interactions.bundle_item)[:, 5]
    assert not holders[5]
    assert offered(tmp_path / "run", unavailable=[5]) == set(map(str, np.flatnonzero(holders == 0)))


def test_overlap_breaks_its_ties_by_best_sellers(night):
    model = bundlerec.load(night)
    sales = dict(
        zip(model.dataset.ids["bundle"].ids.to_pylist(), model.dataset.recent_sales["now"], strict=True)
    )
    for _, rows in model.recommend(k=8).to_pandas().groupby("user"):
        keys = [(score, sales[kit]) for score, kit in zip(rows["score"], rows["bundle"], strict=True)]
        assert keys == sorted(keys, reverse=True)


def test_check_fails_a_model_that_finds_nothing_or_is_damaged_and_train_rebuilds_it(run, data, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    assert not any("damaged" in reason or "chance" in reason for reason in bundlerec.check(copy))
    for harm in (
        lambda: flip_a_bit(copy / "model/weights.safetensors"),
        lambda: shutil.rmtree(copy / "model"),
    ):
        harm()
        assert any("model is damaged" in reason for reason in bundlerec.check(copy))
        checkpoints = snapshot(copy / "checkpoints")
        bundlerec.train(model="bgcn", data=data, out=copy, device="cpu")
        assert_same_run(copy, run)
        assert snapshot(copy / "checkpoints") == checkpoints
    metrics = metrics_of(copy)
    metrics |= {"best_on_validation": "model"}  # on this small shop EASE is just ahead of BGCN
    (copy / "metrics.json").write_text(json.dumps(metrics))
    assert bundlerec.check(copy) == []
    (copy / "metrics.json").write_text(json.dumps(metrics | {"valid": dict.fromkeys(metrics["valid"], 0.0)}))
    assert bundlerec.check(copy) == ["no metric is better than chance on validation"]


@pytest.mark.parametrize(
    ("kept", "sign"), [(slice(None, None, 2), "user-bundle pairs"), (slice(560), "sales end at")]
)
def test_check_notices_an_export_that_was_cut_off(night, orders, tmp_path, kept, sign):
    assert not any("cut off" in reason for reason in bundlerec.check(night, against=night))
    assert any(sign in reason for reason in bundlerec.check(train_on(orders[kept], tmp_path), against=night))


def test_a_rerun_removes_what_a_killed_import_left(orders, tmp_path):
    tables = {
        "orders": tmp_path / "orders.csv",
        "bundle_item": tmp_path / "kits.csv",
        "out": tmp_path / "a?b/shop?",
    }
    orders.to_csv(tables["orders"])
    CATALOGUE.to_csv(tables["bundle_item"])
    program = f"""if True:
        import os, bundlerec, bundlerec.importing.reading as reading
        reading.fill_down = lambda *_: os.kill(os.getpid(), 9)
        bundlerec.import_data(**{ {key: str(path) for key, path in tables.items()} })"""
    assert run_process([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*/text"))
    bundlerec.import_data(**tables)
    assert not list(tmp_path.rglob(".*")) and PreparedDataset(tables["out"]).dataset.interactions.users == 80


def test_numpy_numbers_are_settings_and_a_path_is_text(run, data, tmp_path):
    source = shutil.copytree(run, tmp_path / r"${oops}\${x}")
    numbers = {"epochs": np.int64(1), "model.lr": np.float32(0.5), "repeats": np.False_}
    bundlerec.train(model="bgcn", data=data, out=tmp_path / "${y}", warm_start=source, **numbers)
    assert bundlerec.recommend(tmp_path / "${y}", k=np.int32(2), repeats=np.True_).num_rows == 2 * 301


def test_two_threads_train_as_one_would(run, data, tmp_path):
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(
                lambda n: bundlerec.train(model="bgcn", data=data, out=tmp_path / n, device="cpu"), "ab"
            )
        )
    for name in "ab":
        torch.testing.assert_close(weights_of(tmp_path / name), weights_of(run), rtol=0, atol=0)


def test_the_callers_hydra_is_untouched(data, tmp_path):
    store = ConfigStore.instance()
    store.store(group="model", name="popularity", node={"theirs": 1})
    before = store.list(""), store.list("model")
    with initialize(version_base=None):
        bundlerec.sweep("model=popularity", "seed=0,1", data=data, out=tmp_path)
        assert compose(overrides=["+model=popularity"]) == {"model": {"theirs": 1}}
    assert (store.list(""), store.list("model")) == before and not HydraConfig.initialized()


def test_an_ascii_locale(night):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    job = run_process([*BUNDLEREC, "recommend", f"run={night}", "users=[é1]", "k=1"], env=environment)
    assert job.stdout.split()[-5::4] == ["é1", "model"], job.stderr


def test_curves_that_cannot_be_written_cost_no_run(cli, run, data, tmp_path, monkeypatch):
    opened = type(tmp_path).open
    monkeypatch.setattr(
        type(tmp_path),
        "open",
        lambda file, *a, **k: opened(type(file)("/dev/full") if "tfevents" in file.name else file, *a, **k),
    )
    status, _, err = cli("train", "model=bgcn", f"data={data}", f"out={tmp_path}", "device=cpu")
    assert status == 0 and err.count("No space left") == 1
    assert metrics_of(tmp_path)["test"] == metrics_of(run)["test"]

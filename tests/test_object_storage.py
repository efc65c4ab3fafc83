"""Data sets in a real S3 server on loopback, behind a relay that can drop and corrupt connections."""

import json
import shutil

import numpy as np
import pytest

import bundlerec
from bundlerec import UserError, retrying, storage
from bundlerec.data import shards
from bundlerec.data.opening import open_dataset
from bundlerec.data.stream import batches
from tests.s3 import SECRET, s3_server
from tests.support import assert_same_run, flip_a_bit, metrics_of


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(started, cache, monkeypatch):
    monkeypatch.setattr(retrying, "PAUSES", [0] * 5)
    started.fault_every = started.sent = 0
    return started


@pytest.mark.parametrize(("kept_bytes", "workers"), [(2**24, 0), (0, 2)])
def test_it_trains_as_from_a_folder_though_connections_fail(
    s3, data, cache, cli, tmp_path, monkeypatch, kept_bytes, workers
):
    monkeypatch.setattr(shards, "KEPT_BYTES", kept_bytes)
    shutil.copytree(data, s3.bucket / (name := f"shop{workers}"))
    s3.fault_every, brief = 3 if kept_bytes else 9, ["model=bgcn", "epochs=1", "device=cpu"]
    status, out, err = cli(
        "train", *brief, f"parallel.workers={workers}", f"data=s3://shop/{name}", f"out={tmp_path}/a"
    )
    assert status == 0 and s3.faults, err
    bundlerec.train(*brief, data=data, out=tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert not list(cache.rglob("*.tar"))
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert not any(SECRET.encode() in content for content in [*stored, out.encode(), err.encode()])


def test_a_rank_reads_only_its_own_blocks_and_the_rest_is_cached(s3, data, monkeypatch):
    monkeypatch.setattr(shards, "KEPT_BYTES", 0)
    shutil.copytree(data, s3.bucket / "ranks")
    open_dataset("s3://shop/ranks")
    s3.sent = 0
    stream = open_dataset("s3://shop/ranks").streams["pairs"]
    assert s3.sent < 3 * (data / "manifest.json").stat().st_size
    found, expected = (
        next(batches(s, 10**6, 0, 0, 0, 1, 8)) for s in (stream, open_dataset(str(data)).streams["pairs"])
    )
    np.testing.assert_equal(found.records, expected.records)
    assert s3.sent < (data / "pairs-00000.tar").stat().st_size / 5


def test_import_writes_there_once(s3, tmp_path):
    bundlerec.demo_export(tmp_path / "export")
    tables = {"orders": tmp_path / "export/orders.csv", "bundle_item": tmp_path / "export/catalogue.csv"}
    for out in ("s3://shop/imported", "s3://shop/imported", tmp_path / "data"):
        bundlerec.import_data(**tables, out=out)
    assert open_dataset("s3://shop/imported").fingerprint == open_dataset(str(tmp_path / "data")).fingerprint
    for out in ("s3://shop/imported", "s3://shop"):
        with pytest.raises(UserError, match="holds something else"):
            bundlerec.import_data(**tables, split="random", out=out)


def test_a_data_set_with_no_checksums_of_its_blocks_is_fetched_whole(s3, data, cache, tmp_path):
    old = shutil.copytree(data, s3.bucket / "old", ignore=shutil.ignore_patterns("*checksums*"))
    rewrite(old, lambda files: {name: file for name, file in files.items() if "checksums" not in name})
    bundlerec.train(model="mfbpr", epochs=1, data="s3://shop/old", out=tmp_path / "run")
    assert metrics_of(tmp_path / "run")["epochs"] == 1 and list(cache.rglob("*.tar"))


def rewrite(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    content = {key: value for key, value in manifest.items() if key not in ("sha256", "files")}
    storage.write_manifest(folder, "data set", content, change(manifest["files"]))


HARMS = {
    "users.parquet: its checksum differs": lambda folder: flip_a_bit(folder / "users.parquet"),
    "pairs-00000.tar: its checksum differs": lambda folder: flip_a_bit(folder / "pairs-00000.tar", 2000),
    "outside its folder": lambda folder: rewrite(folder, lambda files: files | {"../x": files["split.json"]}),
    "manifest.json: FileNotFoundError": lambda folder: (folder / "manifest.json").unlink(),
}


@pytest.mark.parametrize("message", HARMS)
def test_damage_is_named(s3, data, tmp_path, message):
    HARMS[message](shutil.copytree(data, s3.bucket / (name := f"harmed{list(HARMS).index(message)}")))
    with pytest.raises(UserError, match=message):
        bundlerec.train(model="mfbpr", epochs=1, data=f"s3://shop/{name}", out=tmp_path / "run")


def test_an_address_with_a_secret_is_refused_and_not_repeated(cli, s3, tmp_path):
    for address in (f"s3://key:{SECRET}@shop/a", f"s3://shop/a?signature={SECRET}"):
        status, _, err = cli("train", f"data={address}", f"out={tmp_path}/run")
        assert status == 2 and "no password" in err and SECRET not in err

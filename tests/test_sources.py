import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from bundlerec import UserError
from bundlerec.data.opening import open_dataset
from bundlerec.data.sources import SOURCES, git_blob_sha1
from tests.support import flip_a_bit, public_data, run_process


@pytest.fixture
def published(files, cache, monkeypatch):
    """The files, served on loopback as the benchmark `served`, with checksums from git itself."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    checksums = {
        file.name: run_process(["git", "hash-object", file]).stdout.strip() for file in files.iterdir()
    }
    monkeypatch.setitem(
        SOURCES, "served", {"address": f"http://127.0.0.1:{server.server_port}/", "files": checksums}
    )
    monkeypatch.setenv("no_proxy", "*")
    yield files
    server.shutdown()
    server.server_close()


def test_a_benchmark_is_downloaded_once(published):
    expected = open_dataset(str(published)).fingerprint
    assert open_dataset("served").fingerprint == expected
    (published / "user_item.txt").unlink()
    assert open_dataset("served").fingerprint == expected


def test_a_download_is_tried_again(published, monkeypatch):
    answer, failures = (
        SimpleHTTPRequestHandler.do_GET,
        [lambda h: h.send_error(503), lambda h: h.connection.close()],
    )
    monkeypatch.setattr(
        SimpleHTTPRequestHandler, "do_GET", lambda h: (failures.pop() if failures else answer)(h)
    )
    assert open_dataset("served").dataset.interactions.users == 301 and not failures


def test_a_download_with_another_checksum_is_not_kept(published, cache):
    flip_a_bit(published / "user_item.txt", 0)
    with pytest.raises(UserError, match=r"user_item\.txt does not have the published checksum"):
        open_dataset("served")
    assert not list(cache.rglob("*user_item*"))


def test_a_failed_download_says_how_to_work_offline(published):
    (published / "user_item.txt").unlink()
    with pytest.raises(UserError, match=r"cannot download .*user_item\.txt.*BUNDLEREC_DATA"):
        open_dataset("served")


def test_bundlerec_data_comes_before_a_download(published, cache, monkeypatch):
    monkeypatch.setenv("BUNDLEREC_DATA", str(published.rename(published.with_name("served")).parent))
    assert open_dataset("served").dataset.interactions.users == 301
    assert not (cache / "downloads").exists()


def test_a_misspelt_name():
    with pytest.raises(UserError, match=r"data=yoshu .* did you mean youshu"):
        open_dataset("yoshu")


@pytest.mark.parametrize("name", ["youshu", "youshu-cold", "meal", "clothing", "electronic", "food"])
def test_the_recorded_checksums_are_those_of_the_real_files(name):
    found = {file.name: git_blob_sha1(file.read_bytes()) for file in public_data(name).iterdir()}
    assert found == SOURCES[name]["files"]

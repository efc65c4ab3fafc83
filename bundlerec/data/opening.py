"""From whatever `data=` names to a prepared data set, converting on first use."""

import difflib
import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from bundlerec.data import benchmark_format
from bundlerec.data.dataset import Dataset, write_dataset
from bundlerec.data.leak import with_rebuilt_history
from bundlerec.data.prepared import PreparedDataset
from bundlerec.data.remote import Remote, is_address
from bundlerec.data.shards import is_streamed
from bundlerec.data.sources import SOURCES, download
from bundlerec.errors import UserError
from bundlerec.formats import FORMAT_VERSIONS
from bundlerec.requests import ItemHistory
from bundlerec.storage import MANIFEST, checksum

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("BUNDLEREC_CACHE") or user_cache_path("bundlerec")).expanduser()


def _holds_data(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or benchmark_format.has_any_file(folder)


def _locate(data: str) -> Path:
    folder = Path(data).expanduser()
    if _holds_data(folder):
        return folder
    if (root := os.environ.get("BUNDLEREC_DATA")) and _holds_data(local := Path(root).expanduser() / data):
        return local
    if data in SOURCES:
        return download(data, cache_folder() / "downloads" / data)
    if folder.is_dir():
        return folder  # the reader says which file is missing
    close = difflib.get_close_matches(data.lower(), SOURCES, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the benchmarks are {', '.join(SOURCES)}"
    raise UserError(f"data={data} is neither a folder nor a benchmark; {hint}")


def cached_dataset(key: str, make: Callable[[], Dataset], source: str, verify: bool) -> PreparedDataset:
    """The cache's data set for this key, made on first use."""
    name = hashlib.sha256(key.encode()).hexdigest()[:24]
    folder = cache_folder() / f"prepared-v{FORMAT_VERSIONS['data set']}" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # another job may have made it while this one waited
                dataset = make()
                log.info("preparing %s in %s", source, folder)
                write_dataset(dataset, folder)
    try:
        return PreparedDataset(folder, verify)
    except UserError as error:
        raise UserError(f"{error}. Delete its folder to have it prepared again from {source}") from error


def open_dataset(data: str, item_history: ItemHistory = "published", verify: bool = True) -> PreparedDataset:
    """Open a benchmark by name, a folder in the benchmark format, or a prepared folder or its address."""
    source: str | Path = data
    if is_address(data):
        remote = Remote(data)
        prepared = PreparedDataset(
            remote.cached(cache_folder() / "remote", is_streamed, verify), verify, remote
        )
    elif ((source := _locate(data)) / MANIFEST).is_file():
        prepared = PreparedDataset(source, verify)
    else:
        files = benchmark_format.find_files(source)
        key = "".join(map(checksum, files.values()))
        prepared = cached_dataset(key, lambda: benchmark_format.read_dataset(files), str(source), verify)
    if item_history == "published":
        return prepared
    return cached_dataset(
        f"rebuilt {prepared.fingerprint}", lambda: with_rebuilt_history(prepared.dataset), str(source), verify
    )

"""Public benchmarks by name, from their authors' repositories."""

import hashlib
import http.client
import logging
import tomllib
import urllib.request
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from filelock import FileLock

from bundlerec.errors import UserError
from bundlerec.retrying import retried
from bundlerec.storage import drafted

log = logging.getLogger(__name__)

SOURCES: dict[str, Any] = tomllib.loads(resources.files(__package__).joinpath("sources.toml").read_text())
TIMEOUT_SECONDS = 30


def git_blob_sha1(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _content(address: str) -> bytes:
    with urllib.request.urlopen(address, timeout=TIMEOUT_SECONDS) as response:
        return response.read()


def download(name: str, folder: Path) -> Path:
    """Fill `folder` with the benchmark's files, fetching those that are absent or damaged."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        for file_name, expected in SOURCES[name]["files"].items():
            file, address = folder / file_name, SOURCES[name]["address"] + file_name
            if file.exists() and git_blob_sha1(file.read_bytes()) == expected:
                continue
            log.info("downloading %s", address)
            try:
                content = retried(partial(_content, address))
            except (OSError, http.client.HTTPException) as error:
                raise UserError(
                    f"cannot download {address}: {error}. With no network, put the files in a folder "
                    f"named {name} and set BUNDLEREC_DATA to the folder above it"
                ) from error
            if git_blob_sha1(content) != expected:
                raise UserError(f"{address} does not have the published checksum, so it was not kept")
            with drafted(file) as draft:
                draft.write_bytes(content)
    return folder

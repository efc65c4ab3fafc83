"""Data sets in object storage, at any address that fsspec knows. It finds the credentials itself."""

import hashlib
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from filelock import FileLock

from bundlerec.errors import UserError
from bundlerec.retrying import Damaged, retried
from bundlerec.storage import MANIFEST, checksum, drafted, read_json, read_manifest

log = logging.getLogger(__name__)

T = TypeVar("T")


def is_address(name: object) -> bool:
    return isinstance(name, str) and "://" in name


class Remote:
    def __init__(self, address: str) -> None:
        for link in address.split("::"):
            if urlsplit(link).password is not None or "?" in link:
                raise UserError(
                    "an address must hold no password or query, since it is logged and stored. Put the "
                    "credentials where the storage's own tools find them, such as AWS_ACCESS_KEY_ID"
                )
        self.address = address.rstrip("/")

    def _call(self, name: str, action: Callable[[Any, str], T]) -> T:
        """`action` gets the file system and the file's path in it."""
        from fsspec.core import url_to_fs

        try:  # each time, since a loader's worker cannot use its parent's connections
            system, root = url_to_fs(self.address)
        except (ImportError, ValueError) as error:
            raise UserError(
                f"cannot open {self.address}: {error}. For S3, in a checkout of bundlerec: pip "
                f'install ".[s3]"'
            ) from None
        try:
            return retried(lambda: action(system, f"{root}/{name}"))
        except Exception as error:  # each storage has errors of its own, and some quote the request
            cause = str(error) if isinstance(error, Damaged) else type(error).__name__
            raise UserError(
                f"cannot use {self.address}/{name}: {cause}. Check the address and the credentials"
            ) from None

    def read(
        self, name: str, start: int | None, stop: int | None, is_right: Callable[[bytes], bool]
    ) -> bytes:
        def checked(system: Any, path: str) -> bytes:
            if not is_right(content := system.cat_file(path, start=start, end=stop)):
                raise Damaged("its checksum differs from the manifest's")
            return content

        return self._call(name, checked)

    def _download(self, name: str, file: Path, sha256: str | None = None) -> None:
        def checked(system: Any, path: str) -> None:
            system.get_file(path, str(draft))
            if sha256 not in (None, checksum(draft)):
                raise Damaged("its checksum differs from the manifest's")

        with drafted(file) as draft:
            self._call(name, checked)

    def _manifest(self, folder: Path) -> dict[str, Any]:
        self._download(MANIFEST, folder / MANIFEST)
        try:
            return read_manifest(folder, "data set", wanted=lambda name: False)
        except UserError as error:
            raise type(error)(str(error).replace(str(folder), self.address)) from None

    def cached(self, cache: Path, streamed: Callable[[str, dict[str, Any]], bool], verify: bool) -> Path:
        """A folder in `cache` with the manifest, and every file but those `streamed(name, manifest)`."""
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            manifest = self._manifest(Path(scratch))
            folder = cache / hashlib.sha256(Path(scratch, MANIFEST).read_bytes()).hexdigest()[:24]
            with FileLock(folder.with_suffix(".lock")):
                for name, expected in manifest["files"].items():
                    file = folder / name
                    if streamed(name, manifest) or (
                        file.exists() and (not verify or checksum(file) == expected["sha256"])
                    ):
                        continue
                    log.info("fetching %s/%s", self.address, name)
                    self._download(name, file, expected["sha256"])
                Path(scratch, MANIFEST).replace(folder / MANIFEST)
        return folder

    def names(self) -> set[str]:
        def listed(system: Any, path: str) -> set[str]:
            system.invalidate_cache()
            return {name.removeprefix(path) for name in system.find(path)}

        return self._call("", listed)

    def upload(self, folder: Path) -> bool:
        """False if something else is there. The manifest goes last, so until then there is no data set."""
        files, present = [*read_json(folder / MANIFEST)["files"], MANIFEST], self.names()
        if MANIFEST in present:
            return self.read(MANIFEST, None, None, bool) == (folder / MANIFEST).read_bytes()
        if not present <= set(files):
            return False
        for name in files:

            def put(system: Any, path: str, name: str = name) -> None:
                if "local" in system.protocol or "sftp" in system.protocol:  # object stores have no folders
                    system.makedirs(path.rpartition("/")[0], exist_ok=True)
                system.put_file(str(folder / name), path)

            self._call(name, put)
        return True

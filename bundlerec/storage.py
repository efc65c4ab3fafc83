"""Files and folders that appear whole or not at all, and manifests that prove it."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from safetensors import SafetensorError

from bundlerec.errors import NewerFormatError, UserError
from bundlerec.formats import FORMAT_VERSIONS, migrated

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST, METRICS_FILE, MODEL_FOLDER = "manifest.json", "metrics.json", "model"
SCRATCH_LOCK = ".scratch-lock"
SWEPT_LEVELS = 3  # a killed import may have started before the parents of its `out` existed
ROWS = "rows"  # the one tensor of a file that several ranks wrote


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def describe_files(files: list[Path]) -> dict[str, dict[str, Any]]:
    return {file.name: {"bytes": file.stat().st_size, "sha256": checksum(file)} for file in sorted(files)}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_files(files: list[Path]) -> None:
    for file in files:
        _sync(file)


def publish(draft: Path, target: Path) -> None:
    """Give a finished file or folder its name, in a way that survives a power cut."""
    sync_files([*draft.iterdir(), draft] if draft.is_dir() else [draft])
    draft.replace(target)
    _sync(target.parent)


def _remove_abandoned(folder: Path, target: Path) -> None:
    """A scratch folder is abandoned if nobody holds its lock, which the kernel frees when a job is killed."""
    for scratch in folder.glob(".*.partial"):
        with suppress(OSError):  # it is in use, or is another user's
            if not (scratch / SCRATCH_LOCK).exists():  # as 0.1.0 left them
                if scratch.name.rsplit(".", 2)[0] == f".{target.name}" and any(scratch.iterdir()):
                    shutil.rmtree(scratch)
            elif len(list(scratch.iterdir())) > 1:  # else its owner may be about to take the lock
                with FileLock(scratch / SCRATCH_LOCK, timeout=0):
                    shutil.rmtree(scratch)


@contextmanager
def scratch_beside(target: Path) -> Iterator[Path]:
    """A private folder on the file system of `target`. It also removes those that killed jobs left there."""
    folders = [parent for parent in target.absolute().parents if parent.is_dir()]
    for folder in folders[:SWEPT_LEVELS]:
        _remove_abandoned(folder, target)
    scratch = Path(tempfile.mkdtemp(".partial", f".{target.name[:40]}.", folders[0]))
    try:
        with FileLock(scratch / SCRATCH_LOCK):
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. It becomes `target` only if the block succeeds.

    A file that it replaces hands on its mode, and its owner and group where that is allowed.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_beside(target) as scratch:
            yield (draft := scratch / "draft")
            if target.is_file():
                old = target.stat()
                for owner in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(PermissionError):
                        os.chown(draft, *owner)
                lost_group = draft.stat().st_gid != old.st_gid
                draft.chmod(stat.S_IMODE(old.st_mode) & ~(stat.S_IRWXG * lost_group))
            publish(draft, target)
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror or error}") from error


def fresh_folder(parent: Path, purpose: str) -> Path:
    """An empty folder, in place of earlier ones for this purpose.

    Its name is new, because other nodes remember for up to a minute what a name on a network file system led
    to.
    """
    for old in parent.glob(f"{purpose}*"):
        shutil.rmtree(old, ignore_errors=True)
    (folder := parent / f"{purpose}-{uuid.uuid4().hex[:12]}").mkdir(parents=True)
    return folder


def write_json(file: Path, content: Any) -> None:
    with drafted(file) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def save_tensors(file: Path, tensors: Mapping[str, "Tensor"]) -> None:
    from safetensors.torch import save_file  # here, so that `check` does not wait for torch

    try:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, file)
    except SafetensorError as error:
        raise UserError(f"cannot write {file}: {error}") from error
    # safetensors ignores the umask, and only the owner could read the file.
    file.chmod(file.parent.stat().st_mode & 0o666)


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{file} is damaged: {error}") from error


def write_manifest(
    folder: Path, kind: str, content: dict[str, Any], files: dict[str, dict[str, Any]] | None = None
) -> None:
    """Record `content` with the checksums of `files`, by default all in the folder."""
    if files is None:
        files = describe_files(list(folder.iterdir()))
    manifest = {"kind": kind, "version": FORMAT_VERSIONS[kind], **content, "files": files}
    write_json(folder / MANIFEST, manifest | {"sha256": _digest(manifest)})


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def read_manifest(
    folder: Path, kind: str, verify: bool = True, wanted: Callable[[str], bool] = bool
) -> dict[str, Any]:
    """The folder's manifest, after checking each `wanted` file's size and, with `verify`, its checksum."""
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("kind") != kind:
        raise UserError(f"{folder / MANIFEST} does not describe a bundlerec {kind}")
    if manifest.get("version") not in range(1, FORMAT_VERSIONS[kind] + 1):
        raise NewerFormatError(
            f"{folder / MANIFEST} has {kind} format {manifest.get('version')}, and this bundlerec reads "
            f"up to format {FORMAT_VERSIONS[kind]}: upgrade bundlerec"
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise UserError(f"{folder / MANIFEST} was altered: it does not match its own checksum")
    for name in manifest["files"]:
        if Path(name).name != name or name in ("", "..", MANIFEST):
            raise UserError(f"{folder / MANIFEST} names a file outside its folder: {name}")
    check_files(folder, {name: file for name, file in manifest["files"].items() if wanted(name)}, verify)
    return migrated(manifest)


def check_files(folder: Path, files: Mapping[str, Any], verify: bool = True) -> None:
    for name, expected in files.items():
        file = folder / name
        if not file.is_file():
            raise UserError(f"{file} is missing")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise UserError(f"{file} was cut or altered: it has {size} bytes, not {expected['bytes']}")
        if verify and checksum(file) != expected["sha256"]:
            raise UserError(f"{file} was altered: its checksum differs from the manifest's")

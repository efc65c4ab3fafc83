"""Files and folders that appear whole or not at all, and manifests that prove it."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from bundlerec.errors import NewerFormatError, UserError

if TYPE_CHECKING:
    from torch import Tensor

MANIFEST, METRICS_FILE = "manifest.json", "metrics.json"
ROWS = "rows"  # the one tensor of a file that several ranks wrote
# Raising a version needs a migration: what a release has stored must open in every later one.
FORMAT_VERSIONS = {"data set": 1, "checkpoint": 1, "model": 1}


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


@contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder. It becomes `target` only if the block succeeds."""
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        publish(draft, target)
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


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


def read_manifest(folder: Path, kind: str, verify: bool = True) -> dict[str, Any]:
    """The folder's manifest, after checking every file's size and, with `verify`, its checksum."""
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("kind") != kind:
        raise UserError(f"{folder / MANIFEST} does not describe a bundlerec {kind}")
    if manifest.get("version") != FORMAT_VERSIONS[kind]:
        raise NewerFormatError(
            f"{folder / MANIFEST} has {kind} format {manifest.get('version')}, and this bundlerec reads "
            f"format {FORMAT_VERSIONS[kind]}: upgrade bundlerec"
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise UserError(f"{folder / MANIFEST} was altered: it does not match its own checksum")
    check_files(folder, manifest["files"], verify)
    return manifest


def check_files(folder: Path, files: Mapping[str, Any], verify: bool = True) -> None:
    for name, expected in files.items():
        file = folder / name
        if Path(name).name != name:
            raise UserError(f"{folder / MANIFEST} names a file outside its folder: {name}")
        if not file.is_file():
            raise UserError(f"{file} is missing")
        if (size := file.stat().st_size) != expected["bytes"]:
            raise UserError(f"{file} was cut or altered: it has {size} bytes, not {expected['bytes']}")
        if verify and checksum(file) != expected["sha256"]:
            raise UserError(f"{file} was altered: its checksum differs from the manifest's")

"""Checkpoints, stored by global row, so that any number of ranks and any layout can read them."""

import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from bundlerec.data.stream import share_of
from bundlerec.errors import DivergedError, NewerFormatError, UserError
from bundlerec.formats import current_name
from bundlerec.parallel.world import World
from bundlerec.storage import (
    check_files,
    describe_files,
    fresh_folder,
    publish,
    read_manifest,
    save_tensors,
    sync_files,
    write_manifest,
)
from bundlerec.training.learner import TensorShard

log = logging.getLogger(__name__)

KEPT = 2


def stored_parts(
    folder: Path, manifest: dict[str, Any], shards: Mapping[str, TensorShard]
) -> Iterator[tuple[TensorShard, Tensor, int]]:
    """For the tensors wanted, by name: each rank's stored part, memory-mapped, and its first row."""
    for file_name, entry in manifest["files"].items():
        with safe_open(folder / file_name, framework="pt") as file:
            for stored, first_row in entry["first_rows"].items():
                if (name := current_name(stored, manifest)) in shards:
                    yield shards[name], file.get_tensor(stored), first_row


class Checkpoints:
    """All ranks call `save` and `load`, and all must see the same folder."""

    def __init__(self, folder: Path, world: World) -> None:
        self._folder, self._world = folder, world

    def saved(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._folder.glob("step-*"))

    def _my_part(self, shard: TensorShard, table_rows: int) -> tuple[Any, int]:
        """What this rank writes of a tensor, and its first global row. Replicas share the writing."""
        if shard.rows is None:
            return (shard.tensor if self._world.is_main else None), 0
        mine = share_of(table_rows, self._world.rank, self._world.size)
        return shard.tensor[mine.start - shard.rows.start : mine.stop - shard.rows.start], mine.start

    def save(self, step: int, shards: Sequence[TensorShard], progress: dict[str, Any]) -> None:
        draft = self._world.on_main(lambda: fresh_folder(self._folder, "partial"))
        try:
            self._write(draft, step, shards, progress)
        except (UserError, OSError):  # such as a full disk, which the half-written files should not keep full
            self._world.on_main(lambda: shutil.rmtree(draft, ignore_errors=True))
            raise

    def _write(self, draft: Path, step: int, shards: Sequence[TensorShard], progress: dict[str, Any]) -> None:
        world = self._world
        ends = world.gather([shard.rows.stop if shard.rows is not None else 0 for shard in shards])
        file, first_rows = draft / f"rank-{world.rank:05d}.safetensors", {}
        with world.together():
            tensors = {}
            for shard, table_ends in zip(shards, zip(*ends, strict=True), strict=True):
                part, first_row = self._my_part(shard, max(table_ends))
                if part is None:
                    continue
                # A finite loss can still give a gradient that is not, and that must not replace good weights.
                if part.numel() and not all(end.isfinite() for end in part.aminmax()):
                    raise DivergedError(f"{shard.name} is not finite after step {step}")
                tensors[shard.name], first_rows[shard.name] = part, first_row
            save_tensors(file, tensors)
            sync_files([file])
            entry = describe_files([file])[file.name] | {"first_rows": first_rows}
        files = dict(world.gather((file.name, entry)))

        if world.size > 1:
            # Each reads what a rank half the job away wrote, which is on another node if there is one.
            with world.together():
                check_files(draft, dict([list(files.items())[(world.rank + world.size // 2) % world.size]]))

        def commit() -> None:
            check_files(draft, files, verify=False)
            write_manifest(draft, "checkpoint", {"progress": progress}, files)
            publish(draft, self._folder / f"step-{step:012d}")
            for old in self.saved()[:-KEPT]:
                # Renamed first, so that half of one is never taken for whole.
                shutil.rmtree(old.rename(old.with_name(f"partial-{old.name}")))

        world.on_main(commit)

    def _verified(self, folder: Path) -> dict[str, Any]:
        world = self._world
        manifest = world.on_main(lambda: read_manifest(folder, "checkpoint", verify=False))
        with world.together():
            check_files(folder, dict(list(manifest["files"].items())[world.rank :: world.size]))
        return manifest

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest whole checkpoint and its manifest. A damaged one above it is set aside."""
        damaged: dict[Path, UserError] = {}
        for folder in reversed(self._world.on_main(self.saved)):
            try:
                manifest = self._verified(folder)
            except NewerFormatError:
                raise
            except UserError as error:
                damaged[folder] = error
                continue
            for newer, cause in damaged.items():
                log.warning("%s. Falling back to the checkpoint before it, %s", cause, folder.name)
                self._world.on_main(partial(newer.rename, newer.with_name(f"damaged-{uuid.uuid4().hex[:8]}")))
            return folder, manifest
        for cause in damaged.values():
            raise UserError(f"{cause}, and no checkpoint is whole. Delete {self._folder} to start again")
        return None

    def load(self, shards: Sequence[TensorShard]) -> dict[str, Any] | None:
        """Fill `shards` from the newest checkpoint and return its progress, if there is one."""
        if (newest := self.newest()) is None:
            return None
        folder, manifest = newest
        for shard, stored, first in stored_parts(folder, manifest, {shard.name: shard for shard in shards}):
            if shard.rows is None:
                shard.tensor.copy_(stored)
                continue
            start, stop = max(first, shard.rows.start), min(first + len(stored), shard.rows.stop)
            if start < stop:
                rows = slice(start - shard.rows.start, stop - shard.rows.start)
                shard.tensor[rows] = stored[start - first : stop - first]
        return manifest["progress"]

"""What is known about a shop: who has which bundles and items, and what the bundles hold."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file

from bundlerec.data.csr import Csr
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.storage import save_tensors

T = TypeVar("T")
KINDS = ("user", "bundle", "item")
HELD_OUT = ("valid", "test")
RELATIONS_FILE = "relations.safetensors"
# Ids are stored in 32 bits, and the graph numbers two kinds of id in one range.
MAX_IDS = 2**30


@dataclass(frozen=True)
class Relations:
    """All that a model may see, in both directions. Validation and test pairs are not in here."""

    user_bundle: Csr
    user_item: Csr
    bundle_item: Csr
    bundle_user: Csr
    item_user: Csr
    item_bundle: Csr

    @classmethod
    def build(cls, user_bundle: Csr, user_item: Csr, bundle_item: Csr) -> Self:
        forward = (user_bundle, user_item, bundle_item)
        return cls(*forward, *(relation.transposed() for relation in forward))

    @property
    def users(self) -> int:
        return len(self.user_bundle)

    @property
    def bundles(self) -> int:
        return len(self.bundle_item)

    @property
    def items(self) -> int:
        return len(self.item_bundle)

    @property
    def never_bought(self) -> np.ndarray:
        """For each bundle, whether it has no buyer in training."""
        return self.bundle_user.lengths == 0

    def remembered(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(self, *arguments)`, made once, since every validation and every head asks for the same."""
        made = self.__dict__.setdefault("_made", {})
        if (build, arguments) not in made:
            made[build, arguments] = build(self, *arguments)
        return made[build, arguments]

    def has_history(self, users: np.ndarray) -> np.ndarray:
        return self.user_bundle.lengths_of(users) + self.user_item.lengths_of(users) > 0


@dataclass(frozen=True)
class Shop:
    relations: Relations
    held_out: dict[str, Csr]
    ids: dict[str, Vocabulary]

    def _arrays(self) -> dict[str, np.ndarray]:
        named = {field.name: getattr(self.relations, field.name) for field in fields(Relations)}
        return {
            f"{name}.{part}": getattr(relation, part)
            for name, relation in (named | self.held_out).items()
            for part in ("indptr", "indices")
        }

    def fingerprint(self) -> str:
        """A checksum of the content, whatever the line ends or row order of the files it came from."""
        digest = hashlib.sha256()
        for name, array in self._arrays().items():
            digest.update(f"{name}{len(array)}".encode())
            digest.update(array.data)
        for kind in KINDS:
            _, offsets, text = self.ids[kind].ids.buffers()
            ends = np.frombuffer(offsets, np.int64, len(self.ids[kind]) + 1)
            digest.update(ends.data)
            digest.update(text[: ends[-1]])
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        save_tensors(
            folder / RELATIONS_FILE, {name: torch.from_numpy(a) for name, a in self._arrays().items()}
        )
        for kind in KINDS:
            self.ids[kind].save(folder / f"{kind}s.parquet")

    @classmethod
    def load(cls, folder: Path) -> Self:
        ids = {kind: Vocabulary.load(folder / f"{kind}s.parquet") for kind in KINDS}
        # The torch loader maps the file, so the ranks of a node share one copy.
        arrays = load_file(folder / RELATIONS_FILE)

        def relation(name: str, column_kind: str) -> Csr:
            indptr, indices = arrays[f"{name}.indptr"].numpy(), arrays[f"{name}.indices"].numpy()
            return Csr(indptr, indices, len(ids[column_kind]))

        relations = Relations(*(relation(f.name, f.name.split("_")[1]) for f in fields(Relations)))
        return cls(relations, {split: relation(split, "bundle") for split in HELD_OUT}, ids)

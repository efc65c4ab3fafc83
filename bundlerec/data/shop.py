"""What is known about a shop: the relations of training, what was held out, and the ids."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from safetensors.torch import load_file

from bundlerec.data.csr import Csr
from bundlerec.data.relations import NAMES, Relations
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError
from bundlerec.settings import Settings
from bundlerec.storage import read_json, save_tensors, write_json

KINDS = ("user", "bundle", "item")
HELD_OUT = ("valid", "test")
SPLIT_ENDS = (0.7, 0.8)  # of training and validation, in a split that bundlerec makes
RELATIONS_FILE, SPLIT_FILE = "relations.safetensors", "split.json"
# Ids are stored in 32 bits, and the graph numbers two kinds of id in one range.
MAX_IDS = 2**30
MAX_BUNDLE_SIZE = 10_000
# When a ranking is made: before the pairs of that split, or "now", after all.
Moment = Literal["valid", "test", "now"]


def check_bundle_size(bundle: str, size: int) -> None:
    if size > MAX_BUNDLE_SIZE:
        raise UserError(f"{bundle} has {size:,} items, and the limit is {MAX_BUNDLE_SIZE:,}")


class Split(Settings):
    """How the pairs were divided. "none" is a refit's, which holds nothing out."""

    by: Literal["published", "time", "random", "none"] = "published"
    valid_from: str | None = None
    test_from: str | None = None
    catalogue: bool = True  # if not, a bundle is known only from its sales
    shared_skus: bool = False  # whether an item and a bundle with one id are one product
    last_sale: str | None = None
    known: list[int] | None = None  # how many of the first users, bundles and items occur in training
    rows: dict[str, int] = {}  # noqa: RUF012  # what became of the rows imported


@dataclass(frozen=True)
class Shop:
    relations: Relations
    held_out: dict[str, Csr]
    ids: dict[str, Vocabulary]
    split: Split = field(default_factory=Split)
    held_items: dict[str, Csr] = field(default_factory=dict)  # user-item pairs that go with `held_out`
    recent_sales: dict[str, np.ndarray] = field(default_factory=dict)  # by moment, given timestamps
    latest_contents: Csr | None = None  # with no catalogue, the items of each bundle's latest sale
    marked_withdrawn: np.ndarray | None = None  # the bundles that the catalogue lists as no longer sold

    @cached_property
    def withdrawn(self) -> np.ndarray:
        """For each bundle, whether it is only history: an imported catalogue lacks it, or marks it so."""
        withdrawn = (self.relations.bundle_item.lengths == 0) & bool(self.split.rows)
        withdrawn[[] if self.marked_withdrawn is None else self.marked_withdrawn] = True
        return withdrawn

    @cached_property
    def training(self) -> Relations:
        """What a model trains on. Even the ids that first occur later are kept from it."""
        return self.relations.first(*self.split.known) if self.split.known else self.relations

    def at(self, moment: Moment, repeats: bool = False) -> Relations:
        """The relations for scoring at that moment."""
        passed = {"valid": (), "test": ("valid",) if self.split.by == "time" else (), "now": HELD_OUT}[moment]
        no_items = Csr.empty(self.relations.users, self.relations.items)
        # Published results bar only the bundles of training, so evaluation on their splits does too.
        as_published = self.split.by == "published" and moment != "now"
        offered = None
        if not self.split.catalogue and moment != "now":  # that the others exist gives away that they sell
            offered = ~self.relations.never_bought
            for split in passed:
                offered[self.held_out[split].indices] = True
        if self.withdrawn.any():
            offered = ~self.withdrawn if offered is None else offered & ~self.withdrawn
        return replace(
            self.relations,
            offered=offered,
            recent_sales=self.recent_sales.get("now" if self.split.by == "none" else moment),
            since=tuple((self.held_out[split], self.held_items.get(split, no_items)) for split in passed),
            bars="nothing" if repeats else "owned" if as_published else "twins",
        )

    def with_nothing_held_out(self) -> "Shop":
        now, everyone = self.at("now"), np.arange(self.relations.users)
        return Shop(
            Relations.build(now.bundles_of(everyone), now.items_of(everyone), now.bundle_item),
            {split: Csr.empty(now.users, now.bundles) for split in HELD_OUT},
            self.ids,
            Split(by="none", **self.split.model_dump(include={"rows", "shared_skus", "last_sale"})),
            recent_sales={} if now.recent_sales is None else {"now": now.recent_sales},
            latest_contents=self.latest_contents,
            marked_withdrawn=self.marked_withdrawn,
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        named = {name: getattr(self.relations, name) for name in NAMES} | self.held_out
        named |= {f"{split}_items": items for split, items in self.held_items.items()}
        named |= {} if self.latest_contents is None else {"latest_contents": self.latest_contents}
        parts = {} if self.marked_withdrawn is None else {"withdrawn": self.marked_withdrawn}
        parts |= {
            f"{name}.{part}": getattr(r, part) for name, r in named.items() for part in ("indptr", "indices")
        }
        return parts | {
            f"recent_sales.{moment}": sales for moment, sales in sorted(self.recent_sales.items())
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
        write_json(folder / SPLIT_FILE, self.split.model_dump())
        for kind in KINDS:
            self.ids[kind].save(folder / f"{kind}s.parquet")

    @classmethod
    def load(cls, folder: Path) -> Self:
        ids = {kind: Vocabulary.load(folder / f"{kind}s.parquet") for kind in KINDS}
        # The torch loader maps the file, so the ranks of a node share one copy.
        arrays: dict[str, Any] = {name: t.numpy() for name, t in load_file(folder / RELATIONS_FILE).items()}

        def relation(name: str, column_kind: str) -> Csr:
            return Csr(arrays[f"{name}.indptr"], arrays[f"{name}.indices"], len(ids[column_kind]))

        named: dict[str, Any] = {name: relation(name, name.split("_")[1]) for name in NAMES}
        return cls(
            Relations(**named),
            {split: relation(split, "bundle") for split in HELD_OUT},
            ids,
            Split.checked(read_json(folder / SPLIT_FILE)),
            {
                split: relation(f"{split}_items", "item")
                for split in HELD_OUT
                if f"{split}_items.indptr" in arrays
            },
            {name.partition(".")[2]: a for name, a in arrays.items() if name.startswith("recent_sales.")},
            relation("latest_contents", "item") if "latest_contents.indptr" in arrays else None,
            arrays.get("withdrawn"),
        )

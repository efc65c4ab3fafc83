"""A data set: the interactions of training, what was held out, the ids, and any events and features."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pyarrow import feather
from safetensors.torch import load_file

from bundlerec.data.csr import Csr
from bundlerec.data.events import Events
from bundlerec.data.features import StoredFeatures
from bundlerec.data.interactions import NAMES, Interactions
from bundlerec.data.shards import write_shards
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError
from bundlerec.randomness import generator
from bundlerec.settings import Settings
from bundlerec.storage import drafted, read_json, save_tensors, write_json, write_manifest

KINDS = ("user", "bundle", "item")
HELD_OUT = ("valid", "test")
SPLIT_ENDS = (0.7, 0.8)  # of training and validation, in a split that bundlerec makes
RELATIONS_FILE, SPLIT_FILE = "relations.safetensors", "split.json"
# Ids are stored in 32 bits, and the graph numbers two kinds of id in one range.
MAX_IDS = 2**30
MAX_BUNDLE_SIZE = 10_000
# When a ranking is made: before the pairs of that split, or "now", after all.
AsOf = Literal["valid", "test", "now"]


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
    text_encoder: str | None = None  # that gave the items their vectors
    orders: list[int] | None = None  # how many orders there are by the end of each side
    rows: dict[str, int] = {}  # noqa: RUF012  # what became of the rows imported


@dataclass(frozen=True)
class Dataset:
    interactions: Interactions
    held_out: dict[str, Csr]
    ids: dict[str, Vocabulary]
    split: Split = field(default_factory=Split)
    held_items: dict[str, Csr] = field(default_factory=dict)  # user-item pairs that go with `held_out`
    recent_sales: dict[str, np.ndarray] = field(default_factory=dict)  # by `AsOf`, given timestamps
    latest_contents: Csr | None = None  # with no catalogue, the items of each bundle's latest sale
    marked_withdrawn: np.ndarray | None = None  # the bundles that the catalogue lists as no longer sold
    events: Events | None = None
    features: dict[str, StoredFeatures] = field(default_factory=dict)

    @cached_property
    def withdrawn(self) -> np.ndarray:
        """For each bundle, whether it is only history: an imported catalogue lacks it, or marks it so."""
        withdrawn = (self.interactions.bundle_item.lengths == 0) & bool(self.split.rows)
        withdrawn[[] if self.marked_withdrawn is None else self.marked_withdrawn] = True
        return withdrawn

    @cached_property
    def training(self) -> Interactions:
        """What a model trains on. Even the ids that first occur later are kept from it."""
        whole = self.interactions
        _, bundles, items = known = self.split.known or (whole.users, whole.bundles, whole.items)
        if not self.events:
            return whole.first(*known)
        counts = {"bundle": bundles, "item": items}
        period = 2 if self.split.by == "none" else 0
        features = {kind: stored.as_of(period, counts[kind]) for kind, stored in self.features.items()}
        return replace(
            whole.first(*known),
            events=self._events_by(period).among(bundles, items),
            features=features,
            _made={},
        )

    def orders_of(self, split: str) -> range:
        """The numbers of the orders that are held out for validation, or for the test."""
        side = 1 + HELD_OUT.index(split)
        return range(*self.split.orders[side - 1 : side + 1]) if self.split.orders else range(0)

    def _events_by(self, period: int) -> Any:
        return self.events and self.events.first(self.split.orders[period])  # type: ignore[index]

    def at(self, as_of: AsOf, repeats: bool = False) -> Interactions:
        """What is known before validation, before the test, or now. With `repeats`, nothing is masked."""
        passed = {"valid": (), "test": ("valid",) if self.split.by == "time" else (), "now": HELD_OUT}[as_of]
        no_items = Csr.empty(self.interactions.users, self.interactions.items)
        # Published results mask only the bundles of training, so evaluation on their splits does too.
        as_published = self.split.by == "published" and as_of != "now"
        offered = None
        if not self.split.catalogue and as_of != "now":  # that the others exist gives away that they sell
            offered = ~self.interactions.never_bought
            for split in passed:
                offered[self.held_out[split].indices] = True
        if self.withdrawn.any():
            offered = ~self.withdrawn if offered is None else offered & ~self.withdrawn
        return replace(
            self.interactions,
            offered=offered,
            events=self._events_by(period := 2 if self.split.by == "none" else len(passed)),
            features={kind: stored.as_of(period) for kind, stored in self.features.items()},
            recent_sales=self.recent_sales.get("now" if self.split.by == "none" else as_of),
            since=tuple((self.held_out[split], self.held_items.get(split, no_items)) for split in passed),
            masking="nothing" if repeats else "owned" if as_published else "duplicates",
        )

    def with_nothing_held_out(self) -> "Dataset":
        now, everyone = self.at("now"), np.arange(self.interactions.users)
        return Dataset(
            Interactions.build(now.bundles_of(everyone), now.items_of(everyone), now.bundle_item),
            {split: Csr.empty(now.users, now.bundles) for split in HELD_OUT},
            self.ids,
            Split(
                by="none",
                **self.split.model_dump(
                    include={"rows", "shared_skus", "last_sale", "orders", "text_encoder"}
                ),
            ),
            recent_sales={} if now.recent_sales is None else {"now": now.recent_sales},
            latest_contents=self.latest_contents,
            marked_withdrawn=self.marked_withdrawn,
            events=self.events,
            features=self.features,
        )

    def _arrays(self) -> dict[str, np.ndarray]:
        named = {name: getattr(self.interactions, name) for name in NAMES} | self.held_out
        named |= {f"{split}_items": items for split, items in self.held_items.items()}
        named |= {} if self.latest_contents is None else {"latest_contents": self.latest_contents}
        parts = {} if self.marked_withdrawn is None else {"withdrawn": self.marked_withdrawn}
        parts |= {f"features.{kind}": stored.numbers for kind, stored in sorted(self.features.items())}
        parts |= {f"vectors.{kind}": f.vectors for kind, f in self.features.items() if f.vectors is not None}
        for name, column in vars(self.events).items() if self.events else ():
            (named if isinstance(column, Csr) else parts)[f"events.{name}"] = column
        parts |= {
            f"{name}.{part}": getattr(r, part) for name, r in named.items() for part in ("indptr", "indices")
        }
        return parts | {f"recent_sales.{as_of}": sales for as_of, sales in sorted(self.recent_sales.items())}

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
            digest.update(text[: ends[-1]] if ends[-1] else b"")
        for _, stored in sorted(self.features.items()):
            digest.update(repr(stored.text.to_pydict()).encode())
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        save_tensors(
            folder / RELATIONS_FILE, {name: torch.from_numpy(a) for name, a in self._arrays().items()}
        )
        write_json(folder / SPLIT_FILE, self.split.model_dump())
        for kind in KINDS:
            self.ids[kind].save(folder / f"{kind}s.parquet")
        for kind, stored in self.features.items():
            feather.write_feather(stored.text, folder / f"{kind}-features.arrow", "uncompressed")

    @classmethod
    def load(cls, folder: Path) -> Self:
        ids = {kind: Vocabulary.load(folder / f"{kind}s.parquet") for kind in KINDS}
        # The torch loader maps the file, so the ranks of a node share one copy.
        arrays: dict[str, Any] = {name: t.numpy() for name, t in load_file(folder / RELATIONS_FILE).items()}

        def relation(name: str, column_kind: str) -> Csr:
            return Csr(arrays[f"{name}.indptr"], arrays[f"{name}.indices"], len(ids[column_kind]))

        def events() -> Events:
            lines: dict[str, Any] = {
                f"{kind}s": relation(f"events.{kind}s", kind) for kind in ("item", "bundle")
            }
            return Events(
                **lines, **{n: arrays[f"events.{n}"] for n in Events.__annotations__.keys() - lines}
            )

        named: dict[str, Any] = {name: relation(name, name.split("_")[1]) for name in NAMES}
        return cls(
            Interactions(**named),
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
            events() if "events.users" in arrays else None,
            {
                kind: StoredFeatures(
                    feather.read_table(folder / f"{kind}-features.arrow", memory_map=True),
                    numbers,
                    arrays.get(f"vectors.{kind}"),
                )
                for kind in KINDS
                if (numbers := arrays.get(f"features.{kind}")) is not None
            },
        )


def write_dataset(dataset: Dataset, folder: Path) -> Path:
    """Store a data set, with its tars, so that `data=` can name it.

    Args:
        dataset: As from `generate_shop`.
        folder: A new folder, which is also returned.
    """
    interactions = dataset.training
    everyone = np.arange(interactions.users)
    pairs = {"user": interactions.user_bundle.row_ids(), "bundle": interactions.user_bundle.indices}
    users = {"user": everyone, "bundles": interactions.user_bundle, "items": interactions.user_item}
    shuffled = generator("shards").permutation
    with drafted(folder) as draft:
        draft.mkdir()
        dataset.save(draft)
        streams = {
            "pairs": write_shards(draft, "pairs", pairs, shuffled(interactions.user_bundle.pairs)),
            "users": write_shards(
                draft, "users", users, shuffled(everyone[interactions.has_history(everyone)])
            ),
        }
        if events := interactions.events:
            orders = {"order": np.arange(len(events)), "user": events.users, "timestamp": events.timestamps}
            orders |= {"items": events.items, "bundles": events.bundles}  # type: ignore[dict-item]
            streams["orders"] = write_shards(draft, "orders", orders, shuffled(len(events)))
        sizes = {f"{kind}s": len(ids) for kind, ids in dataset.ids.items()}
        write_manifest(draft, "data set", {"fingerprint": dataset.fingerprint(), **sizes, "streams": streams})
    return folder

"""A prepared data set: memory-mapped relations, id vocabularies, two sets of tars and a manifest."""

from pathlib import Path

import numpy as np

from bundlerec.data.remote import Remote
from bundlerec.data.shards import Shards, is_streamed, write_shards
from bundlerec.data.shop import Shop
from bundlerec.randomness import generator
from bundlerec.storage import drafted, read_manifest, write_manifest


def write_dataset(shop: Shop, folder: Path) -> Path:
    relations = shop.training
    everyone = np.arange(relations.users)
    pairs = {"user": relations.user_bundle.row_ids(), "bundle": relations.user_bundle.indices}
    users = {"user": everyone, "bundles": relations.user_bundle, "items": relations.user_item}
    shuffled = generator("shards").permutation
    with drafted(folder) as draft:
        draft.mkdir()
        shop.save(draft)
        streams = {
            "pairs": write_shards(draft, "pairs", pairs, shuffled(relations.user_bundle.pairs)),
            "users": write_shards(draft, "users", users, shuffled(everyone[relations.has_history(everyone)])),
        }
        sizes = {f"{kind}s": len(ids) for kind, ids in shop.ids.items()}
        write_manifest(draft, "data set", {"fingerprint": shop.fingerprint(), **sizes, "streams": streams})
    return folder


class Dataset:
    def __init__(self, folder: Path, verify: bool = True, remote: Remote | None = None) -> None:
        """With `remote`, `folder` is its cached part, whose checksums `Remote.cached` has seen to."""
        manifest = read_manifest(folder, "data set", verify, lambda name: not remote)
        self.folder = folder
        self.fingerprint: str = manifest["fingerprint"]
        self.shop = Shop.load(folder)
        self.streams = {
            name: Shards(
                folder,
                name,
                manifest["streams"][name],
                remote if is_streamed(f"{name}-.tar", manifest) else None,
            )
            for name in ("pairs", "users")
        }

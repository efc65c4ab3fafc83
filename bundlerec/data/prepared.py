"""A prepared data set: memory-mapped relations, id vocabularies, two sets of tars and a manifest."""

from pathlib import Path

from bundlerec.data.dataset import Dataset
from bundlerec.data.remote import Remote
from bundlerec.data.shards import Shards, is_streamed
from bundlerec.storage import read_manifest


class PreparedDataset:
    def __init__(self, folder: Path, verify: bool = True, remote: Remote | None = None) -> None:
        """With `remote`, `folder` is its cached part, whose checksums `Remote.cached` has seen to."""
        manifest = read_manifest(folder, "data set", verify, lambda name: not remote)
        self.folder = folder
        self.fingerprint: str = manifest["fingerprint"]
        self.dataset = Dataset.load(folder)
        self.streams = {
            name: Shards(
                folder,
                name,
                manifest["streams"][name],
                remote if is_streamed(f"{name}-.tar", manifest) else None,
            )
            for name in manifest["streams"].keys() & {"pairs", "users", "orders"}
        }

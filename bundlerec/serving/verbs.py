"""The verbs that use a trained model. Each is `load(run).VERB(...)`, shared under torchrun."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from bundlerec.parallel.devices import Device, choose_device
from bundlerec.parallel.world import World, join_world
from bundlerec.serving.recommender import PathName, Recommender
from bundlerec.serving.saved_model import SavedModel
from bundlerec.settings import Settings


class _Placement(Settings):
    device: Device


def _opened(run: PathName, world: World) -> Recommender:
    return Recommender(SavedModel.load(Path(run).expanduser(), world.device), world)


def load(run: PathName, device: Device = "auto") -> Recommender:
    """Open a run folder, or a copy of its `model/` folder."""
    return _opened(run, World(choose_device(_Placement.checked({"device": device}).device)))


def _ask(verb: str, run: PathName, device: Device, request: dict[str, Any]) -> Any:
    with join_world(_Placement.checked({"device": device}).device) as world:
        with world.together():
            recommender = _opened(run, world)
        return getattr(recommender, verb)(**request)


def evaluate(run: PathName, device: Device = "auto", **request: Any) -> dict[str, Any]:
    return _ask("evaluate", run, device, request)


def recommend(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    return _ask("recommend", run, device, request)


def generate(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    return _ask("generate", run, device, request)


def similar(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    return _ask("similar", run, device, request)


def explain(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    return _ask("explain", run, device, request)


def vectors(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    return _ask("vectors", run, device, request)

"""The verbs that use a trained model. Each is `load(run).VERB(...)`, shared under torchrun."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from bundlerec.models.saved import SavedModel
from bundlerec.parallel.devices import choose_device
from bundlerec.parallel.world import World, join_world
from bundlerec.requests import Device, LoadRequest, PathName, takes
from bundlerec.serving.recommender import Recommender


def _opened(run: PathName, world: World) -> Recommender:
    return Recommender(SavedModel.load(Path(run).expanduser(), world.device), world)


@takes(LoadRequest)
def load(request: LoadRequest) -> Recommender:
    """Open a trained model, to ask it many things."""
    return _opened(request.run, World(choose_device(request.device)))


def _verb(method: Callable[..., Any]) -> Callable[..., Any]:
    def ask(run: PathName, device: Device = "auto", **request: Any) -> Any:
        with join_world(LoadRequest.checked({"run": run, "device": device}).device) as world:
            with world.together():
                recommender = _opened(run, world)
            return method(recommender, **request)

    ask.__name__ = ask.__qualname__ = method.__name__
    ask.__doc__ = f"{method.__doc__}\n    run, device: as for `load`"
    return ask


evaluate, recommend, generate = map(
    _verb, (Recommender.evaluate, Recommender.recommend, Recommender.generate)
)
similar, explain, vectors = map(_verb, (Recommender.similar, Recommender.explain, Recommender.vectors))


complete, propose = map(_verb, (Recommender.complete, Recommender.propose))

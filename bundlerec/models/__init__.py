"""The models, by the name that `model=` takes."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from bundlerec.errors import UserError
from bundlerec.models.base import Model, ModelConfig
from bundlerec.models.bgcn import Bgcn
from bundlerec.models.bridge import Bridge
from bundlerec.models.crosscbr import CrossCbr
from bundlerec.models.joint import Joint
from bundlerec.models.lightgcn import LightGcn
from bundlerec.models.mfbpr import Mfbpr
from bundlerec.models.pooled import Pooled
from bundlerec.models.rules import Overlap, Popularity

MODELS: dict[str, type[Model]] = {
    "joint": Joint,
    "pooled": Pooled,
    "bgcn": Bgcn,
    "bridge": Bridge,
    "crosscbr": CrossCbr,
    "lightgcn": LightGcn,
    "mfbpr": Mfbpr,
    "popularity": Popularity,
    "overlap": Overlap,
}
DEFAULT_MODEL = "joint"
ENTRY_POINTS = "bundlerec.models"


def register_model(name: str, model: type[Model]) -> None:
    if MODELS.setdefault(name, model) is not model:
        raise UserError(f"there is already a model named {name}")


def model_class(name: object) -> type[Model]:
    """A stored model holds only a name, which finds code that the user has installed or registered."""
    if isinstance(name, str) and name in MODELS:
        return MODELS[name]
    installed = metadata.entry_points(group=ENTRY_POINTS)
    if not isinstance(name, str) or name not in installed.names:
        raise UserError(
            f"model={name} is unknown; the models are {', '.join(dict.fromkeys([*MODELS, *installed.names]))}"
        )
    return MODELS.setdefault(name, installed[name].load())


def model_config(values: Mapping[str, Any]) -> ModelConfig:
    return model_class(values.get("name")).Config.checked(values, prefix="model.")

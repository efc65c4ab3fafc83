"""The models, by the name that `model=` takes."""

from collections.abc import Mapping
from typing import Any

from bundlerec.errors import UserError
from bundlerec.models.base import Model, ModelConfig
from bundlerec.models.bgcn import Bgcn
from bundlerec.models.bridge import Bridge
from bundlerec.models.rules import Overlap, Popularity

MODELS: dict[str, type[Model]] = {
    "bgcn": Bgcn,
    "bridge": Bridge,
    "popularity": Popularity,
    "overlap": Overlap,
}
DEFAULT_MODEL = "bgcn"


def model_class(name: object) -> type[Model]:
    if not isinstance(name, str) or name not in MODELS:
        raise UserError(f"model={name} is unknown; the models are {', '.join(MODELS)}")
    return MODELS[name]


def model_config(values: Mapping[str, Any]) -> ModelConfig:
    return model_class(values.get("name")).Config.checked(values, prefix="model.")

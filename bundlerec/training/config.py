"""The settings of a run, composed by Hydra and validated by their types."""

import copy
import difflib
import itertools
import json
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any, Self

from hydra import compose, initialize_config_module
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, SerializeAsAny, field_validator

from bundlerec.data.prepare import ItemHistory
from bundlerec.errors import UserError
from bundlerec.evaluation.assessment import MONITOR
from bundlerec.evaluation.metrics import METRICS
from bundlerec.evaluation.task import MIN_RETURNING_USERS, TEST_USERS
from bundlerec.models import DEFAULT_MODEL, MODELS, model_class, model_config
from bundlerec.models.base import ModelConfig
from bundlerec.parallel.devices import Device
from bundlerec.parallel.layout import Layout
from bundlerec.settings import Settings, plain_value

GROUPS = ("model", "experiment")
PLACEMENT = ("device", "parallel", "checkpoint_seconds", "progress")
# Hydra, the process group and the allocator's settings are the process's own, so its threads take turns.
ONE_JOB = threading.RLock()


class TrainConfig(Settings):
    model: SerializeAsAny[ModelConfig]
    item_history: ItemHistory = Field("published", description="rebuilt: only the items of training bundles")
    seed: int = Field(
        0, ge=0, lt=2**32, description="decides the initial weights, the order and all sampling"
    )
    epochs: PositiveInt = Field(200, description="the most epochs, over all phases")
    epoch_steps: PositiveInt | None = Field(None, description="end an epoch, and validate, after this many")
    valid_users: PositiveInt | None = Field(
        20_000, description="size of the fixed sample that validates each epoch; null for all"
    )
    test_users: PositiveInt | None = Field(TEST_USERS, description="the same for the final figures")
    min_valid_users: NonNegativeInt = Field(
        MIN_RETURNING_USERS, description="imported data is refused if fewer held-out users have a history"
    )
    repeats: bool = Field(False, description="offer, and count, bundles that a user already has")
    warm_start: str | None = Field(None, description="a run whose best weights are the start")
    monitor: list[str] = Field(
        list(MONITOR),
        min_length=1,
        description="the validation metrics whose sum picks the best epoch",
    )
    device: Device = Field("auto", description="auto: cuda if torch sees a GPU")
    parallel: Layout = Layout()
    checkpoint_seconds: NonNegativeFloat = Field(
        30, description="time between checkpoints; 0 saves every step"
    )
    progress: bool = Field(True, description="show progress bars, if stderr is a terminal")

    @field_validator("monitor")
    @classmethod
    def _known_metrics(cls, names: list[str]) -> list[str]:
        if not set(names) <= set(METRICS):
            raise ValueError(f"choose among {', '.join(METRICS)}")
        return names

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        return cls.checked({**values, "model": model_config(values["model"])})

    def decisive(self) -> dict[str, Any]:
        """The settings that decide the result, by dotted name. The others may change when a run resumes."""
        return dict(flatten(self.model_dump(exclude=set(PLACEMENT))))


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def as_override(key: str, value: Any) -> str:
    if not isinstance(value := plain_value(value), str | os.PathLike):
        try:
            return f"{key}={json.dumps(value)}"
        except TypeError:
            raise UserError(f"{key}={value!r} is no number, text or list") from None
    # Hydra reads none of JSON's escapes, and OmegaConf would look up what follows `${`.
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return f"{key}={QuotedString(text, Quote.double).with_quotes()}"


def experiments() -> list[str]:
    files = resources.files("bundlerec.configs").joinpath("experiment").iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


@contextmanager
def _own_singletons() -> Iterator[None]:
    """Hydra's state is global, and the caller may be a sweep or a Hydra application itself.

    Its `get_state` and `set_state` would hand the caller copies of its objects, and look for plug-ins again.
    """
    with ONE_JOB:
        Plugins.instance()  # they register their configs only once
        theirs, resolvers = Singleton._instances, dict(BaseContainer._resolvers)
        store: Any = copy.copy(ConfigStore.instance())
        store.repo = {"hydra": store.repo["hydra"]}
        shared: dict[type, Any] = {kind: theirs[kind] for kind in (Plugins, SourcesRegistry)}
        Singleton._instances = shared | {ConfigStore: store}
        try:
            yield
        finally:
            Singleton._instances, BaseContainer._resolvers = theirs, resolvers


@contextmanager
def running_hydra() -> Iterator[Any]:
    """A Hydra that knows every model. Its errors become plain messages."""
    with _own_singletons():
        # The typed configs hold the defaults, and Hydra gets them from there.
        store = ConfigStore.instance()
        defaults = TrainConfig(model=ModelConfig(name=DEFAULT_MODEL)).model_dump(exclude={"model"})
        store.store(name="bundlerec_defaults", node=defaults)
        store.store(name="_dummy_empty_config_", node={})  # which Hydra stores as it is imported
        for name, model in MODELS.items():
            store.store(group="model", name=name, node=model.Config(name=name).model_dump())
        try:
            with initialize_config_module("bundlerec.configs", version_base="1.3"):
                yield GlobalHydra.instance().hydra
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(f"bad settings: {str(error).splitlines()[0]}") from error


def _compose(overrides: Sequence[str]) -> Any:
    with running_hydra():
        return OmegaConf.to_container(compose("train", list(overrides)), resolve=True)


def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException:
        raise UserError(f"cannot read the setting {text}: write key=value, or key='value'") from None


def check_overrides(overrides: Sequence[Override]) -> None:
    """Name a model, a preset or a key that does not exist. Hydra's own message would advise adding it."""
    choices = {
        o.key_or_group: list(o.sweep_string_iterator())
        if o.is_discrete_sweep()
        else [o.get_value_element_as_str()]
        for o in overrides
        if o.key_or_group in GROUPS
    }
    for name in choices.get("model", ()):
        model_class(name.strip("'\""))
    for name in choices.get("experiment", ()):
        if name.strip("'\"") not in experiments():
            raise UserError(f"experiment={name} is unknown; the experiments are {', '.join(experiments())}")

    keys = [o.key_or_group for o in overrides if o.key_or_group not in GROUPS]
    for names in itertools.product(*choices.values()) if keys else ():
        values = _compose([f"{group}={name}" for group, name in zip(choices, names, strict=True)])
        known = [name for name, _ in flatten(values) if name != "model.name"]
        for key in keys:
            if key not in known:
                close = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
                close += difflib.get_close_matches(key, [*known, *GROUPS, "data", "out"], n=1)
                raise UserError(f"unknown setting {key}" + (f"; did you mean {close[0]}?" if close else ""))


def compose_config(overrides: Sequence[str]) -> TrainConfig:
    parsed = [parse_override(text) for text in overrides]
    for override in parsed:
        if override.is_sweep_override():
            raise UserError(
                f"{override.input_line} gives several values: add --multirun, or write a list as [a,b]"
            )
    # Looking for an unknown key takes as long as composing, so it waits for a sign of one.
    check_overrides([override for override in parsed if override.key_or_group in (*GROUPS, "model.name")])
    try:
        values = _compose(overrides)
    except UserError:
        check_overrides(parsed)
        raise
    return TrainConfig.from_values(values)

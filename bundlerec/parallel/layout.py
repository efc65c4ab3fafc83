"""Choosing the tables and the engine. Each can be chosen alone."""

import os
from collections.abc import Mapping
from typing import Literal

from pydantic import Field, model_validator
from torch import nn

from bundlerec.parallel.devices import check_fbgemm
from bundlerec.parallel.engine import DeepSpeedEngine, Engine
from bundlerec.parallel.extras import require
from bundlerec.parallel.tables import LocalTables, Tables
from bundlerec.parallel.world import World, launched
from bundlerec.settings import Settings
from bundlerec.tensors.tables import OptimizerConfig, TableSpec


class Layout(Settings):
    tables: Literal["auto", "local", "replicated", "torchrec"] = Field(
        "auto", description="auto: torchrec under torchrun, else local; on several ranks local is replicated"
    )
    engine: Literal["auto", "plain", "deepspeed"] = Field(
        "auto", description="auto: deepspeed under torchrun, else plain"
    )
    zero: Literal[0, 1, 2] = Field(0, description="DeepSpeed's stage: 1 shards Adam's state, 2 gradients too")
    precision: Literal["fp32", "bf16"] = Field("fp32", description="of dense products; weights stay in fp32")
    accumulate: int = Field(1, ge=1, le=1024, description="micro-batches into which a rank splits its part")
    workers: int | None = Field(
        None, ge=0, le=64, description="processes that read and sample for a rank; null: by its spare cores"
    )

    @model_validator(mode="after")
    def _zero_needs_deepspeed(self) -> "Layout":
        if self.zero and self.engine == "plain":
            raise ValueError("zero needs parallel.engine=deepspeed")
        return self

    def resolved(self) -> "Layout":
        automatic = {"tables": "torchrec", "engine": "deepspeed"} if launched() else EMBEDDED
        automatic = automatic | {"engine": "deepspeed"} if self.zero else automatic
        return self.model_copy(update={axis: automatic[axis] for axis, value in self if value == "auto"})

    @property
    def needs_group(self) -> bool:
        return self.tables == "torchrec" or self.engine == "deepspeed"

    def import_libraries(self, world: World) -> None:
        if self.tables == "torchrec":
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(world.size))
            require("torchrec")
            check_fbgemm(world.device, require("fbgemm_gpu").__variant__)
        if self.engine == "deepspeed":
            # DeepSpeed reads both from the environment, the first as it is imported.
            os.environ.setdefault("DS_ACCELERATOR", world.device.type)
            os.environ.setdefault("LOCAL_RANK", str(world.local_rank))
            require("deepspeed")

    def place_tables(
        self, specs: Mapping[str, TableSpec], config: OptimizerConfig, seed: int, world: World
    ) -> Tables:
        self.import_libraries(world)
        if self.tables != "torchrec":
            return LocalTables(specs, config, seed, world)
        from bundlerec.parallel.sharded import ShardedTables

        return ShardedTables(specs, config, seed, world)

    def place_dense(
        self, model: nn.Module, rates: Mapping[str, float], weight_decay: float, world: World
    ) -> Engine:
        model.to(world.device)
        if self.engine == "deepspeed" and rates:  # it refuses a module with no parameters
            return DeepSpeedEngine(model, rates, weight_decay, world, self.zero, self.accumulate)
        return Engine(model, rates, weight_decay, world)


EMBEDDED = {"tables": "local", "engine": "plain"}

"""Choosing the tables and the engine. Each can be chosen alone."""

import os
from typing import Literal

from pydantic import Field

from bundlerec.models.base import LearnedConfig, Model
from bundlerec.parallel.engine import DeepSpeedEngine, Engine
from bundlerec.parallel.extras import require
from bundlerec.parallel.tables import LocalTables, Tables
from bundlerec.parallel.world import World, launched
from bundlerec.settings import Settings


class Layout(Settings):
    tables: Literal["auto", "local", "replicated", "torchrec"] = Field(
        "auto", description="auto: torchrec under torchrun, else local; on several ranks local is replicated"
    )
    engine: Literal["auto", "plain", "deepspeed"] = Field(
        "auto", description="auto: deepspeed under torchrun, else plain"
    )

    def resolved(self) -> "Layout":
        automatic = {"tables": "torchrec", "engine": "deepspeed"} if launched() else EMBEDDED
        return self.model_copy(update={axis: automatic[axis] for axis, value in self if value == "auto"})

    @property
    def needs_group(self) -> bool:
        return self.tables == "torchrec" or self.engine == "deepspeed"

    def import_libraries(self, world: World) -> None:
        if self.tables == "torchrec":
            os.environ.setdefault("LOCAL_WORLD_SIZE", str(world.size))
            require("torchrec")
        if self.engine == "deepspeed":
            # DeepSpeed reads both from the environment, the first as it is imported.
            os.environ.setdefault("DS_ACCELERATOR", world.device.type)
            os.environ.setdefault("LOCAL_RANK", str(world.local_rank))
            require("deepspeed")

    def place(self, model: Model, config: LearnedConfig, seed: int, world: World) -> tuple[Tables, Engine]:
        self.import_libraries(world)
        model.to(world.device)
        tables: Tables
        if self.tables == "torchrec":
            from bundlerec.parallel.sharded import ShardedTables

            tables = ShardedTables(model.tables, config, seed, world)
        else:
            tables = LocalTables(model.tables, config, seed, world)
        # DeepSpeed refuses a module with no parameters.
        use_deepspeed = self.engine == "deepspeed" and any(True for _ in model.parameters())
        return tables, (DeepSpeedEngine if use_deepspeed else Engine)(model, config, world)


EMBEDDED = {"tables": "local", "engine": "plain"}

"""Who runs the backward pass and steps the dense weights: plain torch, or DeepSpeed."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from bundlerec.parallel.extras import require
from bundlerec.parallel.optimizers import (
    MOMENTS,
    gradient_of,
    moments_of,
    started_adam,
    step_with,
    with_state,
)
from bundlerec.parallel.world import World


class Engine:
    def __init__(
        self, model: nn.Module, rates: Mapping[str, float], weight_decay: float, world: World
    ) -> None:
        """`rates` has the learning rate of each of the model's parameters."""
        self._world, self.weights = world, dict(model.named_parameters())
        groups: dict[float, list[Tensor]] = {}
        for name, weight in self.weights.items():
            groups.setdefault(rates[name], []).append(weight)
        self.adam: Any = started_adam(groups, weight_decay) if groups else None

    def _moments(self, weight: Tensor) -> dict[str, Tensor]:
        return moments_of(self.adam, weight)

    def state(self) -> dict[str, Tensor]:
        """Each dense weight and its optimizer state, whole. This is collective."""
        return {
            f"{name}/{part}": tensor
            for name, weight in self.weights.items()
            for part, tensor in {"weight": weight.detach(), **self._moments(weight)}.items()
        }

    def adopt(self, state: Mapping[str, Tensor] | None = None) -> None:
        """The weights, or all of a `state()`, were written to. Here those are the only copies."""

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        if self.adam:
            gradients = [gradient_of(weight) for weight in self.adam.state]
            if self._world.size > 1:
                mean = self._world.mean(nn.utils.parameters_to_vector(gradients))
                nn.utils.vector_to_parameters(mean, gradients)
            step_with(self.adam, gradients)


class DeepSpeedEngine(Engine):
    """The model holds no table, which matters: `initialize` would broadcast rank 0's shard over the rest."""

    def __init__(
        self,
        model: nn.Module,
        rates: Mapping[str, float],
        weight_decay: float,
        world: World,
        zero: int,
        accumulate: int,
    ) -> None:
        super().__init__(model, rates, weight_decay, world)
        self._deepspeed = deepspeed = require("deepspeed")
        # Otherwise the first start on a CPU compiles a shared-memory collective for a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # The default buckets take gigabytes.
        bucket = min(2**24, 2 * sum(weight.numel() for weight in self.weights.values()) + 1024)
        settings = {
            "train_micro_batch_size_per_gpu": 1,  # required, but only DeepSpeed's own reports read it
            "gradient_accumulation_steps": accumulate,
            "managed_gradient_accumulation": accumulate == 1,  # else `step` ends a batch, as in plain torch
            "gradient_clipping": 0.0,
            "zero_optimization": {
                "stage": zero,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
            },
        }
        self.adam.state.clear()
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=self.adam, config=settings)
        self._zero = self._engine.optimizer if zero else None
        with_state(self.adam)  # ZeRO has replaced each group's weights by this rank's flat part of them
        if self._zero:
            self._zero._lazy_init_hp_params_optimizer_state()  # else it waits for the first step

    def _moments(self, weight: Tensor) -> dict[str, Tensor]:
        if not self._zero:
            return super()._moments(weight)
        return {part: self._deepspeed.utils.safe_get_full_optimizer_state(weight, part) for part in MOMENTS}

    def adopt(self, state: Mapping[str, Tensor] | None = None) -> None:
        if not self._zero:
            return
        self._zero.refresh_fp32_params()
        for (name, weight), part in itertools.product(self.weights.items(), MOMENTS if state else ()):
            self._deepspeed.utils.safe_set_full_optimizer_state(weight, (state or {})[f"{name}/{part}"], part)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def step(self) -> None:
        self._engine.step()

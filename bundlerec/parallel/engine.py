"""Who runs the backward pass and steps the dense weights: plain torch, or DeepSpeed."""

import torch
from torch import Tensor, nn

from bundlerec.models.base import LearnedConfig, Model
from bundlerec.parallel.extras import require
from bundlerec.parallel.optimizers import Adam, gradient_of
from bundlerec.parallel.world import World


class Engine:
    def __init__(self, model: Model, config: LearnedConfig, world: World) -> None:
        self._world = world
        self._weights = dict(model.named_parameters())
        decay = config.weight_decay if config.dense_weight_decay is None else config.dense_weight_decay
        groups: dict[float, list[Tensor]] = {}
        for name, weight in self._weights.items():
            groups.setdefault((config.dense_lr or config.lr) * model.rate_scale(name), []).append(weight)
        self.adams = [Adam(weights, lr, decay) for lr, weights in groups.items()]

    def state(self) -> dict[str, dict[str, Tensor]]:
        """Live views of each dense weight and its optimizer state."""
        moments = {weight: adam.moments(weight) for adam in self.adams for weight in adam.state}
        return {
            name: {"weight": weight.detach(), **moments[weight]} for name, weight in self._weights.items()
        }

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        for adam in self.adams:
            gradients = [gradient_of(weight) for weight in adam.state]
            if self._world.size > 1:
                mean = self._world.mean(nn.utils.parameters_to_vector(gradients))
                nn.utils.vector_to_parameters(mean, gradients)
            adam.step(gradients)
        for weight in self._weights.values():
            weight.grad = None


class DeepSpeedEngine(Engine):
    """The model holds no table, which matters: `initialize` would broadcast rank 0's shard over the rest."""

    def __init__(self, model: Model, config: LearnedConfig, world: World) -> None:
        super().__init__(model, config, world)
        deepspeed = require("deepspeed")
        # Otherwise the first start on a CPU compiles a shared-memory collective for a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        settings = {
            "train_micro_batch_size_per_gpu": 1,  # required, but only DeepSpeed's own reports read it
            "gradient_clipping": 0.0,
            "zero_optimization": {"stage": 0},
        }
        optimizer = torch.optim.Adam([{"params": list(adam.state), **adam.settings} for adam in self.adams])
        for adam in self.adams:
            optimizer.state.update(adam.state)
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def step(self) -> None:
        self._engine.step()

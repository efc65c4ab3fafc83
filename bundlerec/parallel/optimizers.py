"""Optimizers whose state is a few named tensors, so that a checkpoint can hold it by global row."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

ADAGRAD_EPSILON = 1e-8
MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM_CONSTANTS: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "amsgrad": False,
    "maximize": False,
}


class Adam:
    """torch's fused Adam, with its state made at once so that loading a checkpoint is a copy in place.

    `torch.optim.Adam` calls the same kernel, but imports the compiler: a second and 75 MB.
    """

    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        self.settings: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "fused": True}
        self.state = {
            weight: {
                "step": torch.zeros((), dtype=torch.float32, device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
            for weight in weights
        }

    def moments(self, weight: Tensor) -> dict[str, Tensor]:
        return {name: self.state[weight][name] for name in MOMENTS}

    def set_steps(self, steps: int) -> None:
        """Every weight is stepped at every step, so the count needs no place in a checkpoint."""
        for state in self.state.values():
            state["step"].fill_(steps)

    @torch.no_grad()
    def step(self, gradients: list[Tensor]) -> None:
        """One gradient for each weight, in their order."""
        steps, means, squares = (
            [s[name] for s in self.state.values()] for name in ("step", "exp_avg", "exp_avg_sq")
        )
        adam(list(self.state), gradients, means, squares, [], steps, **self.settings, **ADAM_CONSTANTS)


def gradient_of(weight: Tensor) -> Tensor:
    """Zero for a weight that the loss did not use, so that every layout steps it alike."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()


def padded_width(width: int) -> int:
    """FBGEMM stores rows in multiples of four values, and averages their squares over all of those."""
    return -(-width // 4) * 4


def rowwise_adagrad(weight: Tensor, squares: Tensor, rows: Tensor, gradient: Tensor, lr: float) -> None:
    """Step the given unique rows, as FBGEMM's fused kernel does: one sum of squares for each row."""
    sums = squares[rows] + torch.linalg.vector_norm(gradient, dim=1).square_() / padded_width(weight.shape[1])
    squares[rows] = sums
    weight.index_add_(0, rows, gradient.mul_((-lr / (sums.sqrt_() + ADAGRAD_EPSILON))[:, None]))

"""Optimizers whose state is a few named tensors, so that a checkpoint can hold it by global row."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

ADAGRAD_EPSILON = 1e-8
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
        return {name: self.state[weight][name] for name in ("exp_avg", "exp_avg_sq")}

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


def rowwise_adagrad(
    weight: Tensor, squares: Tensor, rows: Tensor | slice, gradient: Tensor, lr: float, weight_decay: float
) -> None:
    """Step the given unique rows, as FBGEMM's fused kernel does: one sum of squares for each row."""
    if weight_decay:
        gradient = gradient.add(weight[rows], alpha=weight_decay)
    squares[rows] += gradient.square().sum(1) / padded_width(weight.shape[1])
    weight[rows] -= gradient * (lr / (squares[rows].sqrt() + ADAGRAD_EPSILON))[:, None]

"""Optimizers whose state is a few named tensors, so that a checkpoint can hold it by global row."""

from collections.abc import Iterable

import torch
from torch import Tensor

ADAGRAD_EPSILON = 1e-8


def make_adam(weights: Iterable[Tensor], lr: float, weight_decay: float) -> torch.optim.Adam:
    """Adam with its state made at once, so that loading a checkpoint is a copy in place."""
    adam = torch.optim.Adam(weights, lr=lr, weight_decay=weight_decay, fused=True)
    for weight in adam.param_groups[0]["params"]:
        adam.state[weight] = {
            "step": torch.zeros((), dtype=torch.float32, device=weight.device),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
    return adam


def adam_moments(adam: torch.optim.Adam, weight: Tensor) -> dict[str, Tensor]:
    return {name: adam.state[weight][name] for name in ("exp_avg", "exp_avg_sq")}


def set_adam_steps(adam: torch.optim.Adam | None, steps: int) -> None:
    """Every weight is stepped at every step, so the count needs no place in a checkpoint."""
    for state in adam.state.values() if adam else ():
        state["step"].fill_(steps)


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

"""Optimizers whose state is a few named tensors, so that a checkpoint can hold it by global row."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.optim import Adam

ADAGRAD_EPSILON = 1e-8
MOMENTS = ("exp_avg", "exp_avg_sq")


def started_adam(groups: Mapping[float, list[Tensor]], weight_decay: float) -> Adam:
    """Fused Adam for the weights of each learning rate."""
    return with_state(
        Adam([{"params": w, "lr": lr} for lr, w in groups.items()], weight_decay=weight_decay, fused=True)
    )


def with_state(adam: Adam) -> Adam:
    """torch waits for the first step to make the state. Made now, a checkpoint can be copied into it."""
    for weight in (weight for group in adam.param_groups for weight in group["params"]):
        step = torch.zeros((), dtype=torch.float32, device=weight.device)
        adam.state[weight] = {"step": step} | {name: torch.zeros_like(weight) for name in MOMENTS}
    return adam


def moments_of(adam: Adam, weight: Tensor) -> dict[str, Tensor]:
    return {name: adam.state[weight][name] for name in MOMENTS}


def step_with(adam: Adam, gradients: Iterable[Tensor]) -> None:
    """One gradient for each of the optimizer's weights, in their order."""
    for weight, gradient in zip(adam.state, gradients, strict=True):
        weight.grad = gradient
    adam.step()
    adam.zero_grad()


def gradient_of(weight: Tensor) -> Tensor:
    """Zero for a weight that the loss did not use, so that every layout steps it alike."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()


def padded_width(width: int) -> int:
    """FBGEMM stores rows in multiples of four values, and averages their squares over all of those."""
    return -(-width // 4) * 4


def rowwise_adagrad(weight: Tensor, squares: Tensor, rows: Tensor, gradient: Tensor, lr: float) -> None:
    """Step some rows in place, as FBGEMM's fused kernel does.

    Args:
        weight: [R, D].
        squares: [R], each row's sum of squared gradients.
        rows: [K], unique.
        gradient: [K, D], which is overwritten.
        lr: The learning rate.
    """
    sums = squares[rows] + torch.linalg.vector_norm(gradient, dim=1).square_() / padded_width(weight.shape[1])
    squares[rows] = sums
    weight.index_add_(0, rows, gradient.mul_((-lr / (sums.sqrt_() + ADAGRAD_EPSILON))[:, None]))

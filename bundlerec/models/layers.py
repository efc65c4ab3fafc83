"""Layers that models share. On a CPU they are bound by memory traffic, so each makes few passes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bundlerec.models.base import Bags, Step
from bundlerec.randomness import generator, hashed

# A row shorter than this is scaled as if it were this long, so a zero row stays zero.
MIN_LENGTH = 1e-6
# The logit of what is not allowed. With -inf, a row with nothing allowed would give NaN gradients.
NEVER = -1e9


def constant(values: np.ndarray) -> Tensor:
    """A tensor that follows its module to a device and stays out of its saved weights."""
    return nn.Buffer(torch.tensor(values, dtype=torch.get_default_dtype()), persistent=False)


def widened(logits: Tensor) -> Tensor:
    """Under bf16 the products are narrow, and the softmax and the sums of a loss must not be."""
    return logits.to(torch.get_default_dtype())


def bar(logits: Tensor, pairs: Bags) -> None:
    """Assigning a Python number would make a GPU wait for its copy."""
    logits.index_put_((pairs.rows, pairs.indices), logits.new_full((), NEVER))


class Dropout(nn.Module):
    """Dropout whose masks are windows, at random offsets, on one long random mask.

    Drawing a fresh mask costs a CPU ten times as much as a graph propagation; a window costs nothing.
    Within a mask the entries are independent, as usual. It depends only on the seed, the step and `site`.
    """

    OFFSETS = 2**20

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self._pool = torch.empty(0)
        self._pool_key: tuple[Any, ...] = ()

    def mask(self, like: Tensor, shape: tuple[int, ...], step: Step, site: str) -> Tensor:
        size, key = int(np.prod(shape)), (step.seed, like.device)
        if len(self._pool) < size + self.OFFSETS or self._pool_key != key:
            # A longer pool starts with the shorter one, so growing it, with room to spare, changes no mask.
            kept = (
                generator(step.seed, "dropout").random(size + size // 8 + self.OFFSETS, np.float32)
                >= self.rate
            )
            self._pool, self._pool_key = (
                torch.from_numpy(kept).to(like.device, torch.get_default_dtype()),
                key,
            )
            self._pool.div_(1 - self.rate)
        offset = int(hashed(step.seed, step.number, site)[0]) % self.OFFSETS
        return self._pool[offset : offset + size].view(shape)

    def forward(self, x: Tensor, step: Step | None, site: str, whole_rows: bool = False) -> Tensor:
        """With no step, as in evaluation, nothing is dropped."""
        if step is None or not self.rate:
            return x
        return x * self.mask(x, (len(x), 1) if whole_rows else x.shape, step, site)

    def joined(self, left: Tensor, right: Tensor, step: Step | None, site: str) -> Tensor:
        """The dropout of the two side by side, in one pass."""
        if step is None or not self.rate:
            return torch.cat([left, right], 1)
        return _MaskedJoin.apply(
            left, right, self.mask(left, (len(left), left.shape[1] + right.shape[1]), step, site)
        )


class _MaskedJoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, mask: Tensor) -> Tensor:
        ctx.widths = widths = [left.shape[1], right.shape[1]]
        ctx.masks, joined = mask.split(widths, 1), torch.empty_like(mask)
        for part, its_mask, place in zip((left, right), ctx.masks, joined.split(widths, 1), strict=True):
            torch.mul(part, its_mask, out=place)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right = map(torch.mul, gradient.split(ctx.widths, 1), ctx.masks)
        return left, right, None


class _UnitRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min_(MIN_LENGTH).reciprocal_()
        unit = x * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        unit, scale = ctx.saved_tensors
        scratch = gradient * unit
        along = scratch.sum(-1, keepdim=True)
        return torch.addcmul(gradient, unit, along, value=-1, out=scratch).mul_(scale)


def unit_rows(x: Tensor) -> Tensor:
    """`F.normalize`, with a third of its passes over memory in the backward direction."""
    return _UnitRows.apply(x)


class _LogSumExp(torch.autograd.Function):
    """`logsumexp` that keeps the softmax for the backward pass, where torch's computes it again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        chances = logits.softmax(-1)
        ctx.save_for_backward(chances)
        return logits.amax(-1, keepdim=True) - chances.amax(-1, keepdim=True).log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * gradient


def log_sum_exp(logits: Tensor) -> Tensor:
    """Over the last dimension, which is kept."""
    return _LogSumExp.apply(logits)

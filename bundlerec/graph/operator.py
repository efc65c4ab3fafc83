"""The one sparse product: a weighted sum over neighbours is an embedding-bag lookup."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def weighted_sum(x: Tensor, indptr: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """A CSR matrix times `x`, outside autograd."""
    # Detached and contiguous inputs take torch's fast kernel, which keeps nothing for a backward pass.
    return F.embedding_bag(
        indices,
        x.detach().contiguous(),
        indptr,
        mode="sum",
        per_sample_weights=weights.detach().to(x.dtype).contiguous(),
        include_last_offset=True,
    )


class CsrMatrix(nn.Module):
    """CSR arrays that follow their model to its device and stay out of its checkpoints."""

    indptr: Tensor
    indices: Tensor
    weights: Tensor

    def __init__(self, matrix: sp.sparray) -> None:
        super().__init__()
        matrix = matrix.tocsr()
        index_type = np.int32 if matrix.nnz < 2**31 else np.int64
        self.register_buffer("indptr", torch.from_numpy(matrix.indptr.astype(index_type)), persistent=False)
        self.register_buffer("indices", torch.from_numpy(matrix.indices.astype(index_type)), persistent=False)
        self.register_buffer("weights", torch.tensor(matrix.data, dtype=torch.get_default_dtype()), False)

    def forward(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        return weighted_sum(
            x, self.indptr, self.indices, self.weights if kept is None else self.weights * kept
        )


def product(matrix: sp.sparray, x: Tensor) -> Tensor:
    """`matrix @ x` outside autograd. Of a memory-mapped `x` it reads only the rows named."""
    return CsrMatrix(matrix).to(x.device)(x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: "SparseOperator", kept: Tensor | None) -> Tensor:
        ctx.operator, ctx.kept = operator, kept
        return operator.matrix(x, kept)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        kept = None if ctx.kept is None else ctx.kept.index_select(0, ctx.operator.transposed_order)
        return ctx.operator.transpose(gradient, kept), None, None


class SparseOperator(nn.Module):
    """Multiplies by a constant sparse matrix. The backward pass is the same lookup on the transpose."""

    def __init__(self, matrix: sp.sparray) -> None:
        super().__init__()
        self.matrix = CsrMatrix(matrix)
        self.transpose = CsrMatrix(matrix.tocsr().T)

    @cached_property
    def transposed_order(self) -> Tensor:
        """For each entry of the transpose, its place among the matrix's."""
        return self.matrix.indices.argsort(stable=True)

    def forward(self, x: Tensor, kept: Tensor | None = None) -> Tensor:
        """`kept` scales each entry of the matrix, for edge dropout."""
        return _Product.apply(x, self, kept)

    def sum_of_powers(self, x: Tensor, layers: int) -> Tensor:
        """LightGCN's sum of `x` and its successive propagations."""
        total = x
        for _ in range(layers):
            x = self(x)
            total = total + x
        return total


class _SampledDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, columns: Tensor) -> Tensor:
        ctx.save_for_backward(left, right, columns)
        # The gradient of a lookup's weights is just these products, and its kernel gathers no rows.
        bags, width = torch.arange(len(left) + 1, device=left.device), columns.shape[1]
        owners = bags[:-1].repeat_interleave(width)
        dots = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            left.contiguous(), right.contiguous(), columns.contiguous().flatten(), bags * width, owners, 0
        )
        return dots.view_as(columns)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right, columns = ctx.saved_tensors
        width, device = columns.shape[1], columns.device
        flat, weights = columns.flatten(), gradient.flatten()
        to_left = weighted_sum(right, torch.arange(len(left) + 1, device=device) * width, flat, weights)
        ordered, order = flat.sort(stable=True)
        indptr = torch.searchsorted(ordered, torch.arange(len(right) + 1, device=device))
        return to_left, weighted_sum(left, indptr, order // width, weights[order]), None


def sampled_dots(left: Tensor, right: Tensor, columns: Tensor) -> Tensor:
    """`(left @ right.T).gather(1, columns)`, without the whole product."""
    wide = torch.promote_types(left.dtype, torch.float32)
    return _SampledDots.apply(left.to(wide), right.to(wide), columns.long())

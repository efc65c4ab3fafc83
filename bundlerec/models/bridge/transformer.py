"""Pre-norm Transformer blocks, with a key-value cache for decoding."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bundlerec.models.base import Step
from bundlerec.models.common.layers import Dropout


def _silent(inputs: int, outputs: int) -> nn.Linear:
    """A branch that starts at zero, so that a block starts as the identity."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(dim, dim, bias=False)
        self.key_value = nn.Linear(dim, 2 * dim, bias=False)
        self.output = _silent(dim, dim)

    def keys_and_values(self, x: Tensor) -> Tensor:
        """[N, 2, heads, T, D / heads], from `x` [N, T, D]."""
        return self.key_value(x).unflatten(2, (2, self.heads, -1)).permute(0, 2, 3, 1, 4)

    def forward(self, x: Tensor, keys_and_values: Tensor, allowed: Tensor) -> Tensor:
        """[N, L, D], from `x` [N, L, D]. `allowed` broadcasts to [N, heads, L, T]."""
        queries = self.query(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
        keys, values = keys_and_values.unbind(1)
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=allowed)
        return self.output(mixed.transpose(1, 2).flatten(2))


@dataclass
class Cache:
    """One decoder block's keys and values: of the items so far, and of the encoded history."""

    own: Tensor | None = None
    memory: Tensor | None = None


class Block(nn.Module):
    def __init__(self, name: str, dim: int, heads: int, dropout: Dropout, reads_memory: bool) -> None:
        super().__init__()
        self.name, self.dropout = name, dropout
        self.attention = Attention(dim, heads)
        self.memory_attention = Attention(dim, heads) if reads_memory else None
        self.feed_forward = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), _silent(2 * dim, dim))

    def forward(
        self,
        x: Tensor,
        allowed: Tensor,
        step: Step | None,
        memory: tuple[Tensor, Tensor] | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """One block on `x` [N, L, D].

        Args:
            allowed: Which positions each may read; broadcasts to [N, heads, L, positions].
            step: None outside training.
            memory: For a decoder, the encoder's states [N, T, D] and which of them may be read.
            cache: Extended in place.
        """
        cache, normed = cache or Cache(), normalised(x)
        new = self.attention.keys_and_values(normed)
        cache.own = new if cache.own is None else torch.cat([cache.own, new], 3)
        x = x + self.dropout(self.attention(normed, cache.own, allowed), step, f"{self.name} own")
        if self.memory_attention is not None and memory is not None:
            if cache.memory is None:
                cache.memory = self.memory_attention.keys_and_values(memory[0])
            read = self.memory_attention(normalised(x), cache.memory, memory[1])
            x = x + self.dropout(read, step, f"{self.name} memory")
        return x + self.dropout(self.feed_forward(normalised(x)), step, f"{self.name} feed")


def normalised(x: Tensor) -> Tensor:
    """Layer normalisation of [..., D], with no gain of its own: a linear layer follows."""
    return F.layer_norm(x, x.shape[-1:])

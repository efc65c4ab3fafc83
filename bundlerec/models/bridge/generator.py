"""BRIDGE's generator: an encoder over a history, and a decoder that adds one item at a time (Eq. 8 and 9)."""

from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from bundlerec.models.base import Step
from bundlerec.models.bridge.transformer import Block, Cache, normalised
from bundlerec.models.common.layers import Dropout, unit_rows
from bundlerec.settings import Settings
from bundlerec.tensors.operations import MASK_VALUE, constant

# Under Adam a lone number moves by about one learning rate a step. This gain lets it keep up.
SCALAR_GAIN = 100


class GeneratorSettings(Settings):
    depth: PositiveInt = Field(1, le=12, description="blocks in the encoder, and in the decoder")
    heads: PositiveInt = Field(2, description="attention heads")
    context: PositiveInt = Field(24, le=4096, description="items of a history that the encoder reads (T)")
    max_size: int = Field(
        16, ge=2, le=256, description="longest bundle in training, and of the model's own size"
    )
    dropout: float = Field(0.2, ge=0, lt=1, description="in the Transformer")
    pointer: bool = Field(True, description="the decoder can copy an item from the history")
    beta: NonNegativeFloat = Field(0.0, description="size of the Gaussian noise on the logits in training")


class Memory(NamedTuple):
    """N encoded histories.

    Attributes:
        ids: [N, T] items, padded with -1.
        states: [N, 1 + T, D]. State 0 stands for the whole history.
        summary: [N, D], its pooled vector.
    """

    ids: Tensor  # padded with -1
    states: Tensor
    summary: Tensor

    def select(self, rows: Tensor) -> "Memory":
        return Memory(*(part[rows] for part in self))


class Proposal(NamedTuple):
    """At each of L positions, the three kinds of logit that share one softmax.

    Attributes:
        query: [N, L, D]. Its product with an item's vector is that item's logit.
        pointers: [N, L, T], for copying each item of the history.
        stop: [N, L], for the end token.
    """

    query: Tensor  # its product with an item's vector is that item's logit
    pointers: Tensor  # for copying each item of the history
    stop: Tensor  # for the end token


def _readable(ids: Tensor) -> Tensor:
    """The attention mask [N, 1, 1, 1 + T] of histories with these `ids` [N, T]."""
    return nn.functional.pad(ids >= 0, (1, 0), value=True)[:, None, None]


class Generator(nn.Module):
    """Item vectors come from outside, because they are a table."""

    def __init__(self, config: GeneratorSettings, dim: int, sizes: np.ndarray) -> None:
        super().__init__()
        dropout = Dropout(config.dropout)
        self.config, self.scale = config, dim**0.5
        self.encoder, self.decoder = (
            nn.ModuleList(
                Block(f"{side} {n}", dim, config.heads, dropout, side == "decoder")
                for n in range(config.depth)
            )
            for side in ("encoder", "decoder")
        )
        # Position 0 is the start token. The decoder needs positions only to count; the encoder has none.
        self.positions = nn.Parameter(torch.randn(config.max_size + 1, dim) * 0.02)
        self.whole_history = nn.Parameter(torch.randn(dim) * 0.02)
        self.pointer = nn.Linear(dim, dim) if config.pointer else None
        self.stop = nn.Linear(dim, 1, bias=False)
        # The log of the query's length, and offsets for the pointers and for the end at each position.
        self.scalars = nn.Parameter(torch.zeros(2))
        self.stop_offsets = nn.Parameter(torch.zeros(config.max_size + 1))
        # The end starts as likely as it is in bundles of these `sizes`, and all pointers together unlikely.
        ending = np.bincount(sizes.clip(max=config.max_size + 1), minlength=config.max_size + 2)
        going_on = ending.sum() - ending.cumsum()
        self.stop_prior = constant(np.log((ending + 0.1) / (going_on + 0.1))[:-1])
        self.pointer_prior = -np.log(4 * config.context)

    def encode(self, ids: Tensor, vectors: Tensor, summary: Tensor, step: Step | None = None) -> Memory:
        """From the items `ids` [N, T], their `vectors` [N, T, D] and each history's `summary` [N, D]."""
        summary = summary * self.scale
        x = torch.cat([(summary + self.whole_history)[:, None], vectors * self.scale], 1)
        for block in self.encoder:
            x = block(x, _readable(ids), step)
        return Memory(ids, normalised(x), summary)

    def decode(
        self, prefix: Tensor, memory: Memory, step: Step | None = None, caches: list[Cache] | None = None
    ) -> Proposal:
        """Proposals after the start token and after each vector of `prefix` [N, L, D].

        With `caches`, one for each block, only those of the positions that they do not have yet.
        """
        done = caches[0].own.shape[3] if caches and caches[0].own is not None else 0
        positions = torch.arange(prefix.shape[1] + 1, device=prefix.device)
        # Past the longest bundle of training, the last position stands for all.
        known_positions = positions[done:].clamp(max=self.config.max_size)
        tokens = prefix[:, done - 1 :] if done else nn.functional.pad(prefix, (0, 0, 1, 0))
        x = tokens * self.scale + self.positions[known_positions] + memory.summary[:, None]
        earlier = positions <= positions[done:, None]
        for block, cache in zip(self.decoder, caches or [Cache() for _ in self.decoder], strict=True):
            x = block(x, earlier, step, (memory.states, _readable(memory.ids)), cache)

        log_length, pointer_offset = SCALAR_GAIN * self.scalars
        normed = normalised(x)
        if self.pointer is None:
            pointers = x.new_full((*x.shape[:2], memory.ids.shape[1]), MASK_VALUE)
        else:
            pointers = self.pointer(normed) @ memory.states[:, 1:].mT / self.scale + (
                pointer_offset + self.pointer_prior
            )
            pointers = pointers.masked_fill(memory.ids[:, None] < 0, MASK_VALUE)
        stop = (
            self.stop(normed)[..., 0] + (self.stop_prior + SCALAR_GAIN * self.stop_offsets)[known_positions]
        )
        return Proposal(unit_rows(x) * log_length.exp(), pointers, stop)

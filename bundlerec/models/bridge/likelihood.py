"""The generator's softmax in training, over the whole catalogue or over a sample of it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.models.base import Loss, Step
from bundlerec.models.bridge.generator import Memory, Proposal
from bundlerec.models.common.layers import log_sum_exp
from bundlerec.models.common.softmax import sampled_logits
from bundlerec.randomness import hashed
from bundlerec.tensors.operations import MASK_VALUE, widened


class Items(NamedTuple):
    """Ids [...] padded with -1, their vectors [..., D] and their log priors [...]."""

    ids: Tensor
    vectors: Tensor
    prior: Tensor


class Softmax:
    """The decoder's distribution at each position of the target sequences.

    The targets and the pointers enter exactly; `rest` stands for all other items. An item that is already
    in the bundle is left out, as in decoding.
    """

    def __init__(
        self, proposal: Proposal, memory: Memory, targets: Items, rest: Items, beta: float, step: Step
    ) -> None:
        self.proposal, self.memory, self.targets, self.rest = proposal, memory, targets, rest
        ids, device = targets.ids, targets.ids.device
        self.positions = torch.arange(ids.shape[1] + 1, device=device)[:, None]
        self.remaining = (self.positions.T[:, :-1] >= self.positions) & (ids[:, None] >= 0)

        index = torch.searchsorted(rest.ids, ids).clamp_(max=len(rest.ids) - 1)
        offsets = rest.prior.repeat(len(ids), 1).scatter_add_(
            1, index, (rest.ids[index] == ids).to(rest.prior) * MASK_VALUE
        )
        same = (ids[:, :, None] == memory.ids[:, None]) & (ids[:, :, None] >= 0)
        copied = F.pad(same.cumsum(1), (0, 0, 1, 0)) > 0
        logits = [
            sampled_logits(proposal.query, rest.vectors, offsets[:, None]),
            self._logits(proposal.query, targets).masked_fill(~self.remaining, MASK_VALUE),
            widened(proposal.pointers).masked_fill(copied, MASK_VALUE),
            proposal.stop[..., None],
        ]
        if beta:
            noise = torch.Generator(device).manual_seed(int(hashed(step.seed, step.number, "noise")[0]))
            logits = [
                part + beta * torch.randn(part.shape, generator=noise, device=device) for part in logits
            ]
        self._rest, self._targets, self._pointers, self._stop = logits
        self._log_total = torch.cat([log_sum_exp(self._rest), *logits[1:]], 2).logsumexp(2, keepdim=True)

    @staticmethod
    def _logits(query: Tensor, items: Items) -> Tensor:
        return query @ items.vectors.mT + items.prior[:, None]

    def _with_pointers(self, logits: Tensor, ids: Tensor) -> Tensor:
        """Log probabilities [N, L, K] of the items `ids` [N, K], generated with these `logits` or copied."""
        length = logits.shape[1]
        found, index = (ids[:, :, None] == self.memory.ids[:, None]).max(2)
        copy = self._pointers[:, :length].gather(2, index[:, None].expand_as(logits))
        return (
            torch.logaddexp(logits, copy.masked_fill(~found[:, None], MASK_VALUE))
            - self._log_total[:, :length]
        )

    def loss(self, sizes: Tensor, ordered: bool) -> Loss:
        """The generation loss (Eq. 16).

        Args:
            sizes: [N] lengths of the targets before they were cut. One that was cut has no end token.
            ordered: Whether the target at a position is the next item, or any that is still to come.
        """
        wanted = self.remaining & (self.positions.T[:, :-1] == self.positions) if ordered else self.remaining
        log_probabilities = self._with_pointers(self._targets, self.targets.ids).masked_fill(~wanted, 0)
        ends = (sizes[:, None] == self.positions.T) & (sizes[:, None] > 0)
        by_position = (
            log_probabilities.sum(2) / wanted.sum(2).clamp(min=1)
            + (self._stop - self._log_total)[..., 0] * ends
        )
        steps = (wanted.any(2) | ends).sum(1)
        return Loss(-(by_position.sum(1) / steps.clamp(min=1)).sum(), (steps > 0).sum())

    def first_probabilities(self, items: Items) -> Tensor:
        """[N, K]: the probability that each of these items [N, K] is generated first."""
        logits = self._logits(self.proposal.query[:, :1], items)
        return self._with_pointers(logits, items.ids)[:, 0].clamp(max=0).exp() * (items.ids >= 0)

    def first_mean(self, features: Tensor) -> Tensor:
        """[N, W]: the expected row of `features` [I, W] for the first item generated."""
        rest, targets, pointers = (
            (x[:, :1] - self._log_total[:, :1]).exp() for x in (self._rest, self._targets, self._pointers)
        )
        exact = F.embedding(torch.cat([self.targets.ids, self.memory.ids], 1).clamp(min=0), features)
        return rest[:, 0] @ features[self.rest.ids] + (torch.cat([targets, pointers], 2) @ exact)[:, 0]

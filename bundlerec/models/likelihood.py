"""The generator's softmax in training, over the whole catalogue or over a sample of it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.models.base import Loss, Step
from bundlerec.models.generator import Memory, Proposal
from bundlerec.models.layers import NEVER, log_sum_exp, widened
from bundlerec.randomness import hashed


class Items(NamedTuple):
    """Ids padded with -1, their vectors and their log priors."""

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

        place = torch.searchsorted(rest.ids, ids).clamp_(max=len(rest.ids) - 1)
        offsets = rest.prior.repeat(len(ids), 1).scatter_add_(
            1, place, (rest.ids[place] == ids).to(rest.prior) * NEVER
        )
        same = (ids[:, :, None] == memory.ids[:, None]) & (ids[:, :, None] >= 0)
        copied = F.pad(same.cumsum(1), (0, 0, 1, 0)) > 0
        logits = [
            widened(proposal.query @ rest.vectors.T).add_(offsets[:, None]),
            self._logits(proposal.query, targets).masked_fill(~self.remaining, NEVER),
            widened(proposal.pointers).masked_fill(copied, NEVER),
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
        """Log probabilities of items, generated or copied, at the first positions."""
        length = logits.shape[1]
        found, place = (ids[:, :, None] == self.memory.ids[:, None]).max(2)
        copy = self._pointers[:, :length].gather(2, place[:, None].expand_as(logits))
        return torch.logaddexp(logits, copy.masked_fill(~found[:, None], NEVER)) - self._log_total[:, :length]

    def loss(self, sizes: Tensor, ordered: bool) -> Loss:
        """(16). `sizes` are the targets' lengths before they were cut: a cut one has no end token.

        A bundle is a set, so unless `ordered` the target at a position is every item still to come.
        """
        wanted = self.remaining & (self.positions.T[:, :-1] == self.positions) if ordered else self.remaining
        log_chances = self._with_pointers(self._targets, self.targets.ids).masked_fill(~wanted, 0)
        ends = (sizes[:, None] == self.positions.T) & (sizes[:, None] > 0)
        by_position = (
            log_chances.sum(2) / wanted.sum(2).clamp(min=1) + (self._stop - self._log_total)[..., 0] * ends
        )
        steps = (wanted.any(2) | ends).sum(1)
        return Loss(-(by_position.sum(1) / steps.clamp(min=1)).sum(), (steps > 0).sum())

    def first_chances(self, items: Items) -> Tensor:
        """The chance that each of these items is generated first."""
        logits = self._logits(self.proposal.query[:, :1], items)
        return self._with_pointers(logits, items.ids)[:, 0].clamp(max=0).exp() * (items.ids >= 0)

    def first_mean(self, features: Tensor) -> Tensor:
        """The expected row of `features`, which has one for each item, for the first item generated."""
        rest, targets, pointers = (
            (x[:, :1] - self._log_total[:, :1]).exp() for x in (self._rest, self._targets, self._pointers)
        )
        exact = F.embedding(torch.cat([self.targets.ids, self.memory.ids], 1).clamp(min=0), features)
        return rest[:, 0] @ features[self.rest.ids] + (torch.cat([targets, pointers], 2) @ exact)[:, 0]

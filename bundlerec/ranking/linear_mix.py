"""`joint`'s re-ranker: a weighted sum of its heads' scores and of the ranking features."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.interactions import Interactions
from bundlerec.randomness import generator
from bundlerec.ranking.features import FEATURE_NAMES
from bundlerec.ranking.query import Query
from bundlerec.ranking.scorer import Reranker, Scorer
from bundlerec.tensors.operations import MASK_VALUE

# A user's softmax takes this many of the likeliest bundles exactly, and a sample of each kind for the rest.
EXACT, SAMPLED = 128, 64
# The pull on the weights, against a likelihood that is summed over the users.
SHRINKAGE = 2.0


def _even(usable: Sequence[bool]) -> Tensor:
    """[F + 1] weights that average the usable heads."""
    return torch.tensor([*(use / max(sum(usable), 1) for use in usable), *[0.0] * (len(FEATURE_NAMES) + 1)])


class LinearMix(Reranker):
    """It is cheap enough to take the whole catalogue as its candidates.

    `weights[user kind, bundle kind]` is [F + 1]: one for each head and ranking feature, and an offset. Kind 0
    is a user seen in training, or a bundle bought in it, and kind 1 is any other. Heads differ in what they
    know of those. The fit maximises the likelihood of the ground truth under the softmax of the scores, which
    is convex.
    """

    def __init__(
        self, serve_unseen: Sequence[bool], interactions: Interactions, weights: Tensor | None
    ) -> None:
        """`serve_unseen` says for each head whether it can score a user whom training has not seen."""
        self._serve_unseen, self._interactions = serve_unseen, interactions
        self._bundle_kinds = torch.from_numpy(interactions.never_bought).long()
        self.weights = _even([True] * len(serve_unseen)).repeat(2, 2, 1) if weights is None else weights

    def state(self) -> dict[str, Tensor]:
        return {"weights": self.weights}

    def __call__(self, query: Query, candidates: Tensor | None, features: Sequence[Tensor]) -> Tensor:
        unseen, weights = ~self._interactions.has_history(query.users), self.weights.to(features[0])
        user_kinds = torch.from_numpy(unseen).long() if unseen.any() else slice(1)
        by_bundle = weights[:, self._bundle_kinds].permute(2, 0, 1).contiguous()[:, user_kinds]
        if candidates is not None:
            by_bundle = by_bundle.take_along_dim(candidates[None], 2)
        mixed = torch.addcmul(by_bundle[-1], features[0], by_bundle[0])
        for scores, weight in zip(features[1:], by_bundle[1:-1], strict=True):
            mixed.addcmul_(scores, weight)
        return mixed

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor]:
        """Bundles [S] that stand for the unlikely ones, and the log of how many each stands for.

        Each kind is sampled apart, or the weights of a rare kind would go unchecked.
        """
        shuffled = torch.from_numpy(generator("mix", "rest").permutation(len(self._bundle_kinds)))
        kinds = [shuffled[self._bundle_kinds[shuffled] == kind] for kind in (0, 1)]
        counts = [torch.full(kind[:SAMPLED].shape, max(len(kind) / SAMPLED, 1.0)) for kind in kinds]
        return torch.cat([kind[:SAMPLED] for kind in kinds]), torch.cat(counts).log()

    def examples(self, query: Query, scorer: Scorer, ground_truth: Csr) -> tuple[Tensor, Tensor, Tensor]:
        """For C bundles a user: features [N, C, 2(F + 1)], the log of each one's count [N, C], and targets
        [N, C].
        """
        columns = [scores.cpu() for scores in scorer.features(query, None)]
        owned, wanted = (
            torch.from_numpy(pairs.to_scipy(bool).toarray())
            for pairs in (self._interactions.masked(query.bundles), ground_truth)
        )
        if (offered := self._interactions.offered) is not None:
            owned |= torch.from_numpy(~offered)
        wanted &= ~owned
        likely = torch.stack(columns[: len(self._serve_unseen)]).mean(0)
        likely.masked_fill_(owned, -torch.inf).masked_fill_(wanted, torch.inf)
        exact = likely.topk(min(EXACT, ground_truth.columns)).indices
        sample = self._sample[0].expand(len(owned), -1)
        rest = owned.scatter(1, exact, True).gather(1, sample) * MASK_VALUE + self._sample[1]
        log_counts = torch.cat([owned.gather(1, exact) * MASK_VALUE, rest], 1)
        targets = F.pad(F.normalize(wanted.gather(1, exact).float(), p=1), (0, sample.shape[1]))

        candidates = torch.cat([exact, sample], 1)
        features = F.pad(
            torch.stack([column.gather(1, candidates) for column in columns], 2), (0, 1), value=1
        )
        unsold = self._bundle_kinds[candidates, None]
        return torch.cat([features * (1 - unsold), features * unsold], 2), log_counts, targets

    @staticmethod
    def _fitted(examples: Sequence[Any], usable: Sequence[bool]) -> Tensor:
        """[2, F + 1], for both kinds of bundle. Heads that are not `usable` get no weight."""
        from scipy.optimize import minimize  # slow to import, and only fitting needs it

        start = _even(usable).double().repeat(2).numpy()
        if not examples:
            return torch.from_numpy(start).float().view(2, -1)
        features, log_counts, targets = map(torch.cat, zip(*examples, strict=True))

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_probabilities = (features @ torch.from_numpy(weights).float() + log_counts).log_softmax(1)
            errors = log_probabilities.exp() * targets.sum(1, keepdim=True) - targets
            # Bought bundles are pulled towards the start, and the others towards the bought ones.
            sold, unsold = np.split(weights - start, 2)
            penalty = SHRINKAGE * (np.square(sold).sum() + np.square(unsold - sold).sum())
            slope = 2 * SHRINKAGE * np.concatenate([2 * sold - unsold, unsold - sold])
            value = penalty - (log_probabilities * targets).sum(dtype=torch.float64).item()
            return value, slope + (errors.flatten() @ features.flatten(0, 1)).numpy()

        each = [*((0, None if use else 0) for use in usable), *[(None, None)] * len(FEATURE_NAMES)]
        bounds = [*each, (0, 0), *each, (None, None)]  # only the difference of the two offsets matters
        options = {"maxiter": 60, "ftol": 1e-7}
        with threadpool_limits(1, "blas"):  # else scipy's idle threads spin, and take the cores from torch's
            found = minimize(cost, start, jac=True, bounds=bounds, method="L-BFGS-B", options=options)
        return torch.from_numpy(found.x).float().view(2, -1)

    def fit(self, examples: Sequence[Any], final: bool = True, without: int | None = None) -> None:
        """`without` is a head to leave out. Unless it is `final`, the known users' weights serve for all."""
        known = self._fitted(examples, [head != without for head in range(len(self._serve_unseen))])
        usable = [head != without and serves for head, serves in enumerate(self._serve_unseen)]
        self.weights = torch.stack([known, self._fitted(examples, usable) if final else known])

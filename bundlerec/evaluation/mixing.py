"""Fitting a mixture's weights, on validation users other than those that stop the run."""

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.evaluation.evaluator import users_of_rank
from bundlerec.evaluation.topk import chunks
from bundlerec.models.hints import HINTS
from bundlerec.models.layers import NEVER
from bundlerec.models.mixture import Mixture, even_mix
from bundlerec.models.scoring import Query
from bundlerec.parallel.world import World
from bundlerec.randomness import generator

# A third of the validation users fit the few weights. Telling epochs apart takes more.
MAX_FITTING_USERS = 2000
# A user's softmax takes this many of the likeliest bundles exactly, and a sample of each kind for the rest.
EXACT, SAMPLED = 128, 64
# The pull on the weights, against a likelihood that is summed over the users.
SHRINKAGE = 2.0


def split_validation(answers: Csr) -> tuple[Csr, Csr]:
    """The pairs of the users who fit the mix, and those of the users who stop the run."""
    users = generator("mix").permutation(np.flatnonzero(answers.lengths))
    fitting = np.isin(answers.row_ids(), users[: min(len(users) // 3, MAX_FITTING_USERS)])
    return answers.keep(fitting), answers.keep(~fitting)


class MixFitter:
    """Maximises the likelihood of the answers under the softmax of the mixed scores. That is convex."""

    def __init__(self, mixture: Mixture, answers: Csr, world: World) -> None:
        self._mixture = mixture
        # Each kind of bundle is sampled apart, or the weights of a rare kind would go unchecked.
        shuffled = torch.from_numpy(generator("mix", "rest").permutation(answers.columns))
        kinds = [shuffled[mixture.bundle_kinds[shuffled] == kind] for kind in (0, 1)]
        self._sample = torch.cat([kind[:SAMPLED] for kind in kinds])
        self._sample_log_counts = torch.cat(
            [torch.full(kind[:SAMPLED].shape, max(len(kind) / SAMPLED, 1.0)).log() for kind in kinds]
        )
        parts = [
            self._examples(chunk, answers) for chunk in chunks(users_of_rank(answers, world), answers.columns)
        ]
        self._parts = [part for theirs in world.gather(parts) for part in theirs]

    @torch.no_grad()
    def _examples(self, users: np.ndarray, answers: Csr) -> tuple[Tensor, Tensor, Tensor]:
        """For each user and candidate: features, the log of how many bundles it stands for, and target."""
        query, bundles = Query.for_users(users, self._mixture.relations), answers.columns
        columns = [scores.cpu() for scores in self._mixture.features(query)]
        owned, wanted = (
            torch.from_numpy(pairs.to_scipy(bool).toarray())
            for pairs in (self._mixture.relations.barred(query.bundles), answers[users])
        )
        if (offered := self._mixture.relations.offered) is not None:
            owned |= torch.from_numpy(~offered)
        wanted &= ~owned
        exact = (
            torch.stack(columns[: len(self._mixture.heads)])
            .mean(0)
            .masked_fill_(owned, -torch.inf)
            .masked_fill_(wanted, torch.inf)
            .topk(min(EXACT, bundles))
            .indices
        )
        sample = self._sample.expand(len(users), -1)
        rest = owned.scatter(1, exact, True).gather(1, sample) * NEVER + self._sample_log_counts
        log_counts = torch.cat([owned.gather(1, exact) * NEVER, rest], 1)
        targets = F.pad(F.normalize(wanted.gather(1, exact).float(), p=1), (0, sample.shape[1]))

        candidates = torch.cat([exact, sample], 1)
        features = F.pad(
            torch.stack([column.gather(1, candidates) for column in columns], 2), (0, 1), value=1
        )
        unsold = self._mixture.bundle_kinds[candidates, None]
        return torch.cat([features * (1 - unsold), features * unsold], 2), log_counts, targets

    def _fit(self, usable: list[bool]) -> Tensor:
        from scipy.optimize import minimize  # slow to import, and only a mixture needs it

        start = even_mix(usable).double().repeat(2).numpy()
        if not self._parts:
            return torch.from_numpy(start).float().view(2, -1)
        features, log_counts, targets = map(torch.cat, zip(*self._parts, strict=True))

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_chances = (features @ torch.from_numpy(weights).float() + log_counts).log_softmax(1)
            errors = log_chances.exp() * targets.sum(1, keepdim=True) - targets
            # Bought bundles are pulled towards the start, and the others towards the bought ones.
            sold, unsold = np.split(weights - start, 2)
            penalty = SHRINKAGE * (np.square(sold).sum() + np.square(unsold - sold).sum())
            slope = 2 * SHRINKAGE * np.concatenate([2 * sold - unsold, unsold - sold])
            value = penalty - (log_chances * targets).sum(dtype=torch.float64).item()
            return value, slope + (errors.flatten() @ features.flatten(0, 1)).numpy()

        each = [*((0, None if use else 0) for use in usable), *[(None, None)] * len(HINTS)]
        bounds = [*each, (0, 0), *each, (None, None)]  # only the difference of the two offsets matters
        options = {"maxiter": 60, "ftol": 1e-7}
        with threadpool_limits(1, "blas"):  # else scipy's idle threads spin, and take the cores from torch's
            found = minimize(cost, start, jac=True, bounds=bounds, method="L-BFGS-B", options=options)
        return torch.from_numpy(found.x).float().view(2, -1)

    def weights(self, without: str | None = None, unseen: bool = True) -> Tensor:
        """Without `unseen`, the mix for known users stands in for theirs."""
        heads = self._mixture.heads.items()
        known = self._fit([name != without for name, _ in heads])
        usable = [name != without and head.serves_unseen_users for name, head in heads]
        return torch.stack([known, self._fit(usable) if unseen else known])

"""Fitting a mixture's weights, on validation users other than those that stop the run."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.stream import share_of
from bundlerec.evaluation.topk import chunks
from bundlerec.models.mixture import Mixture
from bundlerec.models.scoring import Query
from bundlerec.parallel.world import World
from bundlerec.randomness import generator

MAX_FITTING_USERS = 2000
# A user's softmax takes this many of the likeliest bundles exactly, and a uniform sample for the rest.
EXACT, SAMPLED = 128, 128
# The pull towards an even mix, against a likelihood that is summed over the users.
SHRINKAGE = 2.0
NEVER = -1e9


def split_validation(answers: Csr) -> tuple[Csr, Csr]:
    """The pairs of the users who fit the mix, and those of the users who stop the run."""
    users = generator("mix").permutation(np.flatnonzero(answers.lengths))
    fitting = np.isin(answers.row_ids(), users[: min(len(users) // 2, MAX_FITTING_USERS)])
    return answers.keep(fitting), answers.keep(~fitting)


class MixFitter:
    """Maximises the likelihood of the answers under the softmax of the mixed scores. That is convex."""

    def __init__(self, mixture: Mixture, answers: Csr, world: World) -> None:
        self._mixture = mixture
        users = np.flatnonzero(answers.lengths)
        mine = share_of(len(users), world.rank, world.size)
        parts = [
            self._examples(chunk, answers) for chunk in chunks(users[mine.start : mine.stop], answers.columns)
        ]
        self._parts = [part for theirs in world.gather(parts) for part in theirs]

    @torch.no_grad()
    def _examples(self, users: np.ndarray, answers: Csr) -> tuple[Tensor, Tensor, Tensor]:
        """For each user and candidate: its features, the log of how many bundles it stands for, and its target."""
        query, bundles = Query.for_users(users, self._mixture.relations), answers.columns
        heads = torch.stack([scores.cpu() for scores in self._mixture.head_scores(query)])
        owned, wanted = (
            torch.from_numpy(pairs.to_scipy(bool).toarray()) for pairs in (query.bundles, answers[users])
        )
        wanted &= ~owned
        exact = (
            heads.mean(0)
            .masked_fill_(owned, -torch.inf)
            .masked_fill_(wanted, torch.inf)
            .topk(min(EXACT, bundles))
            .indices
        )
        sample = torch.from_numpy(generator("mix", "rest").permutation(bundles)[:SAMPLED]).expand(
            len(users), -1
        )
        rest = owned.scatter(1, exact, True).gather(1, sample) * NEVER + np.log(bundles / sample.shape[1])
        log_counts = torch.cat([owned.gather(1, exact) * NEVER, rest], 1)
        targets = F.pad(F.normalize(wanted.gather(1, exact).float(), p=1), (0, sample.shape[1]))

        candidates = torch.cat([exact, sample], 1)
        features = F.pad(
            heads.gather(2, candidates.expand(len(heads), -1, -1)).permute(1, 2, 0), (0, 1), value=1
        )
        kinds = F.one_hot(self._mixture.bundle_kinds[candidates], 2)
        return (kinds[..., None] * features[:, :, None]).flatten(2), log_counts, targets

    def _fit(self, usable: list[bool]) -> Tensor:
        from scipy.optimize import minimize  # slow to import, and only a mixture needs it

        start = np.tile([*(np.array(usable) / max(sum(usable), 1)), 0], 2)
        if not self._parts:
            return torch.from_numpy(start).float().view(2, -1)
        features, log_counts, targets = map(torch.cat, zip(*self._parts, strict=True))

        def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
            log_chances = (features @ torch.from_numpy(weights).float() + log_counts).log_softmax(1)
            errors = log_chances.exp() * targets.sum(1, keepdim=True) - targets
            value = (
                -(log_chances * targets).sum(dtype=torch.float64).item()
                + SHRINKAGE * np.square(weights - start).sum()
            )
            return value, (errors.flatten() @ features.flatten(0, 1)).numpy() + 2 * SHRINKAGE * (
                weights - start
            )

        heads = [(0, None if use else 0) for use in usable]
        bounds = [*heads, (0, 0), *heads, (None, None)]  # only the difference of the two offsets matters
        found = minimize(
            cost, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 40, "ftol": 1e-7}
        )
        return torch.from_numpy(found.x).float().view(2, -1)

    def weights(self, without: str | None = None) -> Tensor:
        heads = self._mixture.heads.items()
        seen = [name != without for name, _ in heads]
        unseen = [name != without and head.serves_unseen_users for name, head in heads]
        return torch.stack([self._fit(seen), self._fit(unseen)])

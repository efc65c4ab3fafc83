"""The one top-k, for evaluation and for serving."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.errors import DivergedError
from bundlerec.models.base import as_tensors
from bundlerec.models.layers import bar, top
from bundlerec.models.rules import PopularityScorer
from bundlerec.models.scoring import Query, Scorer
from bundlerec.randomness import generator, hashed

# A CPU wants a chunk's scores in its cache, but enough users that reading the bundles' vectors pays.
SCORES_PER_CHUNK = 2**25 if torch.cuda.is_available() else 2**20
MIN_USERS, MAX_STRETCH = 64, 8
# A user's history and its encoding take memory too, however few the bundles.
MAX_USERS = 8192 if torch.cuda.is_available() else 1024


@dataclass(frozen=True)
class Ranking:
    """Users by k, best first. Where a user has fewer than k bundles left to offer, -1 fills the row."""

    bundles: np.ndarray
    scores: np.ndarray
    fallback: np.ndarray  # for each user, whether popularity stood in for the model


def chunks(users: np.ndarray, scores_each: int) -> Iterator[np.ndarray]:
    """Groups of users whose scores fit in a fixed amount of memory."""
    size = max(
        1, SCORES_PER_CHUNK // scores_each, min(MIN_USERS, MAX_STRETCH * SCORES_PER_CHUNK // scores_each)
    )
    size = min(size, MAX_USERS)
    size -= size % MIN_USERS if size > MIN_USERS else 0
    return (users[start : start + size] for start in range(0, len(users), size))


def _sort_keys(scores: Tensor, tie_breaks: Tensor) -> Tensor:
    """Integers that order as (score, tie-break) does. A negative tie-break wraps round to the top."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    return (
        (bits ^ ((bits >> 31) & 0x7FFFFFFF))
        .long()
        .bitwise_left_shift_(32)
        .bitwise_or_(tie_breaks & 0x7FFFFFFF)
    )


def _settled(scores: Tensor, k: int, cut: Tensor, tie_breaks: Tensor, bundles: int) -> Tensor:
    """The best `k` of rows in which several scores equal the `cut`. It overwrites its arguments."""
    span = 1 << (bundles - 1).bit_length()
    return top(tie_breaks.bitwise_and_(span - 1).add_(scores.sub_(cut).sign_().int(), alpha=span), k)[1]


class Ranker:
    """Ranks the whole catalogue, less the bundles that a user has.

    Equal scores are ordered by a fixed shuffle of the bundles that each user starts at their own place, so
    neither low ids nor any one bundle gains from a tie. A scorer's own `tie_breaks` come before that.
    """

    def __init__(self, scorer: Scorer, relations: Relations, allowed: np.ndarray | None = None) -> None:
        masks = [mask for mask in (allowed, relations.offered) if mask is not None]
        self._barred = torch.from_numpy(~np.logical_and.reduce(masks)) if masks else None
        self.scorer, self.relations, self._popularity = scorer, relations, PopularityScorer(relations)
        self._shuffle = torch.from_numpy(generator("ties").permutation(relations.bundles).astype(np.int32))
        if scorer.tie_breaks is not None:
            order = self._shuffle.argsort()
            self._shuffle = order[scorer.tie_breaks[order].argsort(stable=True)].argsort().int()

    @cached_property
    def _by_sales(self) -> np.ndarray:
        """The bundles on offer, best-selling first."""
        order = self._popularity.sales.argsort(descending=True)
        return (order if self._barred is None else order[~self._barred[order]]).numpy()

    def _shortlist(self, depth: int) -> np.ndarray:
        """The bundles that sell at least as well as the one at this depth, in order of id."""
        sales = self._popularity.sales.numpy()[self._by_sales]
        return np.sort(self._by_sales[sales >= sales[depth]])

    @torch.no_grad()
    def rank(self, query: Query, k: int) -> Ranking:
        had, fallback = self.relations.barred(query.bundles), ~self.scorer.knows(query)
        depth = k + int(had.lengths.max(initial=0))
        if isinstance(self.scorer, PopularityScorer) and depth < len(self._by_sales):
            # All users have the same scores, so few bundles can be among anyone's best.
            ids = self._shortlist(depth)
            scores = self._popularity.sales[ids].repeat(len(had), 1)
            places, best = self._best(scores, had.among(ids), self._shuffle[ids], query.users, k)
            return Ranking(ids[places], best, fallback)

        scores = self.scorer.scores(query)
        if fallback.any():
            scores[torch.from_numpy(fallback)] = self._popularity.sales.to(scores.device)
        if self._barred is not None:
            scores.masked_fill_(self._barred.to(scores.device), -torch.inf)
        self._shuffle = self._shuffle.to(scores.device)
        return Ranking(*self._best(scores, had, self._shuffle, query.users, k), fallback)

    def _best(
        self, scores: Tensor, had: Csr, shuffle: Tensor, users: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best columns, and their scores."""
        bar(scores, as_tensors(had, scores.device), -torch.inf)
        k, bundles = min(k, len(shuffle)), self.relations.bundles
        # One more than k shows whether a tie crosses the cut. Only those rows need keys for every bundle.
        best, columns = top(scores, min(k + 1, len(shuffle)))
        if not (best[:, 0] < torch.inf).all():  # topk puts NaN first
            raise DivergedError("the model's scores are not finite")
        if (ties := (best[:, 1:] == best[:, :-1]) & (best[:, 1:] > -torch.inf)).any():
            starts = (hashed("ties", users) % bundles).astype(np.int32) * (self.scorer.tie_breaks is None)
            start = torch.from_numpy(starts).to(scores.device)[:, None]
            if len(crossing := ties[:, k - 1 :].any(1).nonzero()[:, 0]):
                tied, cut = scores.index_select(0, crossing), best[crossing, -1:]
                columns[crossing] = _settled(tied, k + 1, cut, shuffle - start[crossing], bundles)
            keys = _sort_keys(scores.gather(1, columns), shuffle[columns] - start)
            columns = columns.gather(1, keys.argsort(descending=True))
        best = best[:, :k]
        return columns[:, :k].masked_fill(best == -torch.inf, -1).cpu().numpy(), best.cpu().numpy()

"""The one top-k, for evaluation and for serving."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.errors import DivergedError
from bundlerec.models.rules import PopularityScorer
from bundlerec.models.scoring import Query, Scorer
from bundlerec.randomness import generator, hashed

# A CPU wants a chunk's scores in its cache, but enough users that reading the bundles' vectors pays.
SCORES_PER_CHUNK = 2**25 if torch.cuda.is_available() else 2**20
MIN_USERS, MAX_STRETCH = 64, 8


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
    size -= size % MIN_USERS if size > MIN_USERS else 0
    return (users[start : start + size] for start in range(0, len(users), size))


def top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(k)`. On a CPU a maximum is ten times as quick, so groups of columns are sifted first."""
    (users, columns), depth = scores.shape, math.isqrt(scores.shape[1] // k)
    if depth < 4 or users < 4 or not scores.is_cpu:
        return scores.topk(k)
    groups = columns // depth
    grouped = scores[:, : depth * groups].unflatten(1, (depth, groups))
    best_groups = grouped.amax(1).topk(k, sorted=False).indices
    sifted = (best_groups[:, None] + groups * torch.arange(depth)[:, None]).flatten(1)
    sifted = torch.cat([sifted, torch.arange(depth * groups, columns).expand(users, -1)], 1)
    best, places = scores.gather(1, sifted).topk(k)
    return best, sifted.gather(1, places)


def _sort_keys(scores: Tensor, tie_breaks: Tensor) -> Tensor:
    """Integers that order as (score, tie-break) does. A negative tie-break wraps round to the top."""
    bits = (scores + 0.0).view(torch.int32)  # adding zero turns -0.0 into 0.0
    return (
        (bits ^ ((bits >> 31) & 0x7FFFFFFF))
        .long()
        .bitwise_left_shift_(32)
        .bitwise_or_(tie_breaks & 0x7FFFFFFF)
    )


class Ranker:
    """Ranks the whole catalogue, less the bundles that a user has.

    Equal scores are ordered by a fixed shuffle of the bundles that each user starts at their own place, so
    neither low ids nor any one bundle gains from a tie.
    """

    def __init__(self, scorer: Scorer, relations: Relations, allowed: np.ndarray | None = None) -> None:
        masks = [mask for mask in (allowed, relations.offered) if mask is not None]
        self._barred = torch.from_numpy(~np.logical_and.reduce(masks)) if masks else None
        self.scorer, self.relations, self._popularity = scorer, relations, PopularityScorer(relations)
        self._shuffle = torch.from_numpy(generator("ties").permutation(relations.bundles).astype(np.int32))

    @torch.no_grad()
    def rank(self, query: Query, k: int) -> Ranking:
        scores, fallback = self.scorer.scores(query), ~self.scorer.knows(query)
        device = scores.device
        if fallback.any():
            scores[torch.from_numpy(fallback)] = self._popularity.sales.to(device)
        had = self.relations.barred(query.bundles)
        scores[torch.from_numpy(had.row_ids()), torch.from_numpy(had.indices)] = -torch.inf
        if self._barred is not None:
            scores.masked_fill_(self._barred.to(device), -torch.inf)

        self._shuffle = shuffle = self._shuffle.to(device)
        k = min(k, len(shuffle))
        # One more than k shows whether a tie crosses the cut. Only those rows need keys for every bundle.
        best, bundles = top(scores, min(k + 1, len(shuffle)))
        if not (best[:, 0] < torch.inf).all():  # topk puts NaN first
            raise DivergedError("the model's scores are not finite")
        if (ties := (best[:, 1:] == best[:, :-1])).any():
            starts = (hashed("ties", query.users) % len(shuffle)).astype(np.int32)
            start = torch.from_numpy(starts).to(device)[:, None]
            crossing = ties[:, k - 1 :].any(1).nonzero()[:, 0]
            bundles[crossing] = top(_sort_keys(scores[crossing], shuffle - start[crossing]), best.shape[1])[1]
            bundles = bundles.gather(1, _sort_keys(best, shuffle[bundles] - start).argsort(descending=True))
        best = best[:, :k]
        bundles = bundles[:, :k].masked_fill(best == -torch.inf, -1)
        return Ranking(bundles.cpu().numpy(), best.cpu().numpy(), fallback)

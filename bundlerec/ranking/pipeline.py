"""The four stages, through which validation, evaluation and serving all rank."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bundlerec.randomness import generator, hashed
from bundlerec.ranking.catalogue import Catalogue
from bundlerec.ranking.query import Query
from bundlerec.ranking.scorer import Scorer
from bundlerec.ranking.topk import best_columns
from bundlerec.tensors.operations import as_tensors, mask_pairs


class Ranking(NamedTuple):
    """[N, k], best first. Where a user has fewer than k left to offer, -1 fills the row of `ids`."""

    ids: np.ndarray
    scores: np.ndarray
    fallback: np.ndarray  # [N], whether best sellers stood in for the model


class Pipeline:
    """Retrieve candidates, score them, re-rank them, and apply the rules.

    With no re-ranker, the retrieval's scores are final. A re-ranker with no `depth` takes the whole catalogue
    as its candidates. Equal scores are ordered by the scorer's `tie_breaks`, if it has any, and else by a
    fixed shuffle that each user starts elsewhere, so that neither low ids nor any one id gains from a tie.
    """

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        self.scorer, self.catalogue, self._size = scorer, catalogue, len(catalogue.sales)
        self._priorities = torch.from_numpy(generator("ties").permutation(self._size).astype(np.int32))
        if scorer.tie_breaks is not None:
            order = self._priorities.argsort()
            self._priorities = order[scorer.tie_breaks[order].argsort(stable=True)].argsort().int()

    @torch.no_grad()
    def rank(self, query: Query, k: int, allowed: np.ndarray | None = None) -> Ranking:
        """The best `k` for each of the query's users. `allowed` has a flag for each id of the catalogue."""
        masks = [mask for mask in (allowed, self.catalogue.offered) if mask is not None]
        ruled_out = torch.from_numpy(~np.logical_and.reduce(masks)) if masks else None
        had, fallback, reranker = (
            self.catalogue.masked(query),
            ~self.scorer.knows(query),
            self.scorer.reranker,
        )
        if self.scorer.same_for_everyone is not None:  # so few can be among anyone's best
            ids = self._shortlist(
                self.scorer.same_for_everyone, k + int(had.lengths.max(initial=0)), ruled_out
            )
            scores = self.scorer.same_for_everyone[ids].repeat(len(had), 1)
            mask_pairs(scores, as_tensors(had.among(ids.numpy())), -torch.inf)
            return self._best(query, scores, ids.expand_as(scores), k, fallback)

        shortlists = reranker and reranker.depth
        scores = self.scorer.scores(query) if shortlists else self.final_scores(query)
        if fallback.any():
            scores[torch.from_numpy(fallback)] = self.catalogue.sales.to(scores.device)
        # The rules come before a shortlist is cut, so that lists are full whenever enough qualifies.
        if ruled_out is not None:
            scores.masked_fill_(ruled_out.to(scores.device), -torch.inf)
        mask_pairs(scores, as_tensors(had, scores.device), -torch.inf)
        if not shortlists:
            return self._best(query, scores, None, k, fallback)
        candidates, retrieved = self._top(query, scores, None, max(k, shortlists))
        kept = (retrieved == -torch.inf) | as_tensors(fallback, scores.device)[:, None]
        return self._best(
            query, retrieved.where(kept, self.final_scores(query, candidates)), candidates, k, fallback
        )

    def final_scores(self, query: Query, candidates: Tensor | None = None) -> Tensor:
        """Stages 2 and 3: the scores [N, C] of the `candidates` [N, C], or of the whole catalogue."""
        if self.scorer.reranker:
            return self.scorer.reranker(query, candidates, self.scorer.features(query, candidates))
        scores = self.scorer.scores(query)
        return scores if candidates is None else scores.gather(1, candidates)

    @staticmethod
    def _shortlist(scores: Tensor, depth: int, ruled_out: Tensor | None) -> Tensor:
        """The sorted ids that are not ruled out, and whose `scores` [B] are as good as the one at this
        depth.
        """
        if ruled_out is not None:
            scores = scores.masked_fill(ruled_out, -torch.inf)
        least = scores.topk(min(depth, len(scores)), sorted=False).values.min()
        return ((scores >= least) & (scores > -torch.inf)).nonzero()[:, 0]

    def _top(self, query: Query, scores: Tensor, ids: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
        """The best ids and their scores, [N, k]. `ids` [N, C] are those of the columns, if not all."""
        self._priorities = self._priorities.to(scores.device)
        starts = (hashed("ties", query.users) % self._size).astype(np.int32) * (
            self.scorer.tie_breaks is None
        )
        priorities = self._priorities if ids is None else self._priorities[ids]
        columns, best = best_columns(scores, min(k, scores.shape[1]), priorities, starts, self._size)
        return columns if ids is None else ids.gather(1, columns), best

    def _best(
        self, query: Query, scores: Tensor, ids: Tensor | None, k: int, fallback: np.ndarray
    ) -> Ranking:
        found, best = self._top(query, scores, ids, k) if scores.shape[1] else (scores.long(), scores)
        return Ranking(found.masked_fill(best == -torch.inf, -1).cpu().numpy(), best.cpu().numpy(), fallback)

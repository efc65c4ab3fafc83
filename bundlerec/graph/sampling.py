"""Sampling neighbours, and numbering the rows that a step touches. The cost follows the batch alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from bundlerec.data.csr import Csr, firsts, offsets_of
from bundlerec.randomness import Key, hashed, uniform


@dataclass(frozen=True)
class Fanout:
    """How many neighbours a node keeps (None for all), and the key that decides which."""

    limit: int | None = None
    key: Key = 0

    def at(self, *site: Key) -> "Fanout":
        return replace(self, key=hashed(self.key, *site))

    def neighbours(self, relation: Csr, rows: np.ndarray) -> tuple[Csr, np.ndarray]:
        """The neighbours kept, and for each row how many each of them stands for.

        They are evenly spaced from a random start, so all are equally likely and none is drawn twice.
        """
        if self.limit is None:
            return relation[rows], np.ones(len(rows))
        degrees = relation.lengths_of(rows)
        lengths = np.minimum(degrees, self.limit)
        indptr, spacing = offsets_of(lengths), degrees / lengths.clip(min=1)
        starts = (uniform(self.key, rows) * degrees).astype(np.int64)
        nth = np.arange(indptr[-1]) - np.repeat(indptr[:-1], lengths)
        indices = (nth * np.repeat(degrees, lengths) + np.repeat(starts, lengths)) // np.repeat(
            lengths, lengths
        )
        kept = relation.indices[np.repeat(relation.indptr[rows], lengths) + indices]
        return Csr(indptr, kept, relation.columns), spacing


EVERY_NEIGHBOUR = Fanout()


def _with_ids(part: Any, ids: np.ndarray, count: int) -> Any:
    if isinstance(part, np.ndarray):
        return ids.reshape(part.shape)
    if isinstance(part, Csr):
        return Csr(part.indptr, ids, count)
    return sp.csr_array((part.data, ids, part.indptr), shape=(part.shape[0], count))


def renumbered(**parts: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """The sorted ids that the parts name, and the parts with each id replaced by its index among those.

    A part is an array of ids, in which -1 stays -1, or a `Csr` or sparse matrix whose columns are ids.
    A part that is None stays so.
    """
    absent, parts = dict.fromkeys(parts), {name: part for name, part in parts.items() if part is not None}
    named = [part.ravel() if isinstance(part, np.ndarray) else part.indices for part in parts.values()]
    # Sorting the ids with their positions in the low bits is several times as fast as an argsort.
    keys = np.concatenate([[-1], *named], dtype=np.int64) << 32
    keys |= np.arange(len(keys))
    keys.sort()
    ordered, indices = keys >> 32, np.empty(len(keys), np.int64)
    new = firsts(ordered)
    indices[keys & 0xFFFFFFFF] = np.cumsum(new) - 2
    ids, pieces = ordered[new][1:], np.split(indices[1:], np.cumsum([len(part) for part in named])[:-1])
    return ids, absent | {
        name: _with_ids(part, piece, len(ids))
        for (name, part), piece in zip(parts.items(), pieces, strict=True)
    }

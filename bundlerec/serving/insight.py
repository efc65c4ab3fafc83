"""What is like a bundle or an item, and why a user is offered a bundle."""

import numpy as np
import pyarrow as pa
import torch

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Shop
from bundlerec.errors import UserError
from bundlerec.evaluation.topk import chunks
from bundlerec.models.layers import MIN_LENGTH
from bundlerec.models.scoring import Query, Scorer
from bundlerec.serving.output import TEXT, titled

MAX_EXPLAINED = 5000


def nearest(vectors: torch.Tensor, shop: Shop, kind: str, rows: np.ndarray, k: int) -> pa.Table:
    """By cosine, leaving out each one itself, and withdrawn bundles."""
    names, gone = shop.ids[kind], np.flatnonzero(shop.withdrawn if kind == "bundle" else [])
    lengths, k = torch.linalg.vector_norm(vectors, dim=1).clamp_(min=MIN_LENGTH), min(k, len(vectors) - 1)
    parts = [(np.zeros(0, np.float32), np.zeros(0, np.int64))]
    for chunk in chunks(rows, len(vectors)):
        cosines = (vectors[chunk] / lengths[chunk, None] @ vectors.T).div_(lengths)
        cosines[np.arange(len(chunk)), chunk] = cosines[:, gone] = -torch.inf
        best = cosines.topk(k)
        parts.append((best.values.cpu().numpy().ravel(), best.indices.cpu().numpy().ravel()))
    scores, found = map(np.concatenate, zip(*parts, strict=True))
    columns = {
        kind: names.ids_of(np.repeat(rows, k)),
        "rank": np.tile(np.arange(1, k + 1, dtype=np.int32), len(rows)),
        "similar": names.ids_of(found),
        "score": scores,
    }
    return pa.table(columns | titled(names, found)).filter(scores > -np.inf)


def _without_each(sets: Csr, first: int, left_out: np.ndarray) -> Csr:
    """Copies of the one row of `sets`. Copy n lacks its entry `left_out[n] - first`, if it has such."""
    copies = sets[np.zeros(len(left_out), np.int64)]
    return copies.keep((np.arange(sets.pairs) + first != left_out[:, None]).ravel())


@torch.no_grad()
def contributions(scorer: Scorer, shop: Shop, query: Query, bundle: int, k: int) -> pa.Table:
    """How far the bundle's score falls without each of the user's bundles and items. Largest first."""
    if not scorer.serves_unseen_users:
        raise UserError("this run's model scores from a stored vector; pooled, bridge and joint can explain")
    bundles, count = query.bundles.pairs, query.bundles.pairs + query.items.pairs
    if not 0 < count <= MAX_EXPLAINED:
        raise UserError(
            f"the history has {count:,} bundles and items, and explaining takes 1 to {MAX_EXPLAINED:,}"
        )
    scores = []
    for left_out in chunks(np.arange(-1, count), max(query.bundles.columns, count)):
        lacking = _without_each(query.bundles, 0, left_out), _without_each(query.items, bundles, left_out)
        scores.append(
            scorer.scores(Query(query.users.repeat(len(left_out)), *lacking))[:, bundle].cpu().clone()
        )
    whole, *_ = found = torch.cat(scores).numpy()
    had = {"bundle": query.bundles.indices, "item": query.items.indices}
    columns = {
        "bundle": pa.repeat(shop.ids["bundle"].ids[bundle], count),
        "kind": pa.array([kind for kind, rows in had.items() for _ in rows], TEXT),
        "because": pa.concat_arrays([shop.ids[kind].ids_of(rows) for kind, rows in had.items()]),
        "contribution": whole - found[1:],
    }
    if any(shop.ids[kind].titles is not None for kind in had):
        columns["title"] = pa.array(
            [t for kind, rows in had.items() for t in shop.ids[kind].labels(rows)], TEXT
        )
    return pa.table(columns).sort_by([("contribution", "descending")])[:k]

"""Vectors for items: the shop's own, or those of a pretrained text encoder."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError


def encoded(encoder: str, titles: pa.Array, categories: pa.Array) -> np.ndarray:
    """[products, V] unit vectors, and zeros where there is no text. `encoder` is a model's name or folder."""
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise UserError(
            'a text encoder is an extra; in a checkout of bundlerec: pip install ".[text]"'
        ) from None
    try:
        model = SentenceTransformer(os.path.expanduser(encoder), trust_remote_code=False)  # noqa: PTH111
    except (OSError, ValueError) as error:
        raise UserError(f"cannot load text_encoder={encoder}: {str(error).splitlines()[0]}") from None
    texts = [
        ". ".join(filter(None, parts))
        for parts in zip(titles.to_pylist(), categories.to_pylist(), strict=True)
    ]
    vectors = model.encode(texts, normalize_embeddings=True, show_progress_bar=False)
    return (vectors * np.array([bool(text) for text in texts])[:, None]).astype(np.float32)


def own_vectors(file: Path, items: Vocabulary) -> np.ndarray:
    """[items, V] unit vectors from a Parquet file with the columns `item` and `vector`.

    The rest are zeros.
    """
    try:
        table = pq.ParquetFile(file).read(["item", "vector"])
        given = np.array(table["vector"].to_pylist(), np.float32).reshape(len(table), -1)
        rows = items.rows_meant(table["item"].cast(pa.string()).fill_null("").to_pylist())
    except (KeyError, ValueError, TypeError, OSError, pa.ArrowException) as error:
        raise UserError(
            f"vectors={file} must be Parquet, with an item and a vector of one length in each row: {error}"
        ) from None
    if not (rows >= 0).any() or not np.isfinite(given).all():
        raise UserError(f"vectors={file} names no item that is known, or has values that are not finite")
    vectors = np.zeros((len(items), given.shape[1]), np.float32)
    vectors[rows[rows >= 0]] = (given / np.linalg.norm(given, axis=1, keepdims=True).clip(min=1e-9))[
        rows >= 0
    ]
    return vectors

"""Titles and categories as hashed words, which need no vocabulary and no download."""

import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse as sp

from bundlerec.data.csr import Csr
from bundlerec.data.features import Features
from bundlerec.randomness import hashed

MAX_WORDS = 48  # of one text


def hashed_words(texts: pa.Array, buckets: int, salt: str = "", pairs: bool = False) -> Csr:
    """[texts, buckets]: the words of each text, in lower case. With `pairs`, adjacent words count too."""
    # Scripts with no spaces are taken a character at a time.
    spaced = pc.replace_substring_regex(
        pc.utf8_lower(texts.fill_null("")), r"([\p{Han}\p{Hiragana}\p{Katakana}])", r" \1 "
    )
    lists = pc.list_slice(pc.split_pattern_regex(spaced, r"[^\pL\pN\pM]+"), 0, MAX_WORDS)
    words, rows = pc.list_flatten(lists).dictionary_encode(), pc.list_parent_indices(lists).to_numpy()
    # Without its plural s, so that "mugs" finds "mug".
    stems = [word.removesuffix("s") if len(word) > 3 else word for word in words.dictionary.to_pylist()]
    codes = np.array([zlib.crc32((salt + stem).encode()) if stem else -1 for stem in stems], np.int64)[
        words.indices
    ]
    rows, codes = rows[codes >= 0], codes[codes >= 0]
    if pairs:
        same = rows[1:] == rows[:-1]
        joined = hashed(codes[1:][same], codes[:-1][same]).astype(np.int64) & 0xFFFFFFFF
        rows, codes = np.concatenate([rows, rows[1:][same]]), np.concatenate([codes, joined])
    return Csr.from_pairs(rows, codes % buckets, (len(texts), buckets))


def words_of(features: Features, buckets: int) -> Csr:
    """[products, buckets]: the words of each title and category."""
    return hashed_words(features.titles, buckets) | hashed_words(features.categories, buckets, "category ")


def tf_idf(texts: pa.Array, pairs: bool = False) -> sp.csr_array:
    """[texts, words] with rows of unit length, so that their inner products are cosines."""
    words = hashed_words(texts, 2**24, pairs=pairs)
    words = words.among(np.unique(words.indices))
    rarity = np.log((1 + len(texts)) / np.bincount(words.indices, minlength=words.columns).clip(min=1))
    matrix = words.to_scipy() @ sp.diags_array(rarity.astype(np.float32))
    return (sp.diags_array(1 / np.sqrt(matrix.multiply(matrix).sum(1)).clip(min=1e-9)) @ matrix).tocsr()

"""Random numbers as a function of keys (seed, step, entity), so no rank or restart can change them."""

import zlib
from functools import reduce

import numpy as np

Key = int | str | np.ndarray


def _word(key: int | str) -> int:
    return zlib.crc32(key.encode()) if isinstance(key, str) else int(key)


def generator(*keys: int | str) -> np.random.Generator:
    """A stream of numbers that belongs to these keys."""
    # SeedSequence ignores trailing zeros; the count keeps (1,) apart from (1, 0).
    return np.random.default_rng([len(keys), *map(_word, keys)])


def _absorb(state: np.ndarray, key: Key) -> np.ndarray:
    """One round of SplitMix64."""
    word = key.astype(np.uint64) if isinstance(key, np.ndarray) else np.uint64(_word(key))
    state = state + word + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> 31)


def hashed(*keys: Key) -> np.ndarray:
    """64 random bits for each element of the keys, which broadcast together."""
    return reduce(_absorb, keys, np.zeros(1, np.uint64))


def uniform(*keys: Key) -> np.ndarray:
    """A number in [0, 1) for each element of the keys."""
    return (hashed(*keys) >> 11) * 2.0**-53

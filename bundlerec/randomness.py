"""Random numbers as a function of keys (seed, step, entity), so no rank or restart can change them."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import takewhile
from operator import rshift
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Key = int | str | np.ndarray
Bits = TypeVar("Bits", bound=Any)
_TORCH_STREAM = threading.RLock()


def _word(key: int | str) -> int:
    return zlib.crc32(key.encode()) if isinstance(key, str) else int(key)


def generator(*keys: int | str) -> np.random.Generator:
    """A NumPy generator that belongs to these keys, such as `(step.seed, step.number, "negatives")`."""
    # SeedSequence ignores trailing zeros; the count keeps (1,) apart from (1, 0).
    return np.random.default_rng([len(keys), *map(_word, keys)])


@contextmanager
def torch_seeded(seed: int) -> Iterator[None]:
    """For building modules, which draw from torch's global stream. The caller's stream does not move."""
    with _TORCH_STREAM, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _mixed(state: Bits, down: Callable[[Any, int], Any], word: Callable[[int], Any]) -> Bits:
    """One round of SplitMix64, in place. `down` shifts in zeros, and `word` makes a 64-bit constant."""
    state += word(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= down(state, shift)
        state *= word(factor)
    state ^= down(state, 31)
    return state


def _absorb(state: np.ndarray, key: Key) -> np.ndarray:
    word = key.astype(np.uint64) if isinstance(key, np.ndarray) else np.uint64(_word(key))
    return _mixed(state + word, rshift, np.uint64)


def hashed(*keys: Key) -> np.ndarray:
    """64 random bits for each element of the keys: numbers, names, or arrays that broadcast together."""
    return reduce(_absorb, keys, np.zeros(1, np.uint64))


def uniform(*keys: Key) -> np.ndarray:
    """A number in [0, 1) for each element of the keys, as `hashed` takes them."""
    return (hashed(*keys) >> 11) * 2.0**-53


# The same bits on a device. torch has no arithmetic for unsigned words, and signed ones wrap round alike.


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)


def _down(state: Tensor, shift: int) -> Tensor:
    return (state >> shift).bitwise_and_((1 << 64 - shift) - 1)


def hashed_on_device(*keys: int | str | Tensor) -> Tensor:
    """`hashed`, as signed words. At least one key is a tensor."""
    leading = list(takewhile(lambda key: not isinstance(key, Tensor), keys))
    state: Any = _signed(int(hashed(*leading)[0]))  # type: ignore[arg-type]
    for key in keys[len(leading) :]:
        state = _mixed(state + (key if isinstance(key, Tensor) else _word(key)), _down, _signed)
    return state


def uniform_on_device(*keys: int | str | Tensor) -> Tensor:
    """`uniform`, in the broadcast shape of the keys, at least one of which is a tensor."""
    return _down(hashed_on_device(*keys), 11).double().mul_(2.0**-53)

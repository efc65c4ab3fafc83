"""The words of a column's name or of a cell, however they are joined."""

import re
import unicodedata
from functools import lru_cache

LONGEST_TEXT, LONGEST_COMPOUND = 200, 40


def vocabulary(text: str) -> tuple[str, ...]:
    """Words in the order written, which for some lists is the order of trust."""
    return tuple(text.split())


def words(text: str, known: frozenset[str] = frozenset()) -> tuple[str, ...]:
    """In lower case and without accents. A run such as `lineitemsku` is split into `known` words."""
    plain = "".join(
        c for c in unicodedata.normalize("NFKD", text[:LONGEST_TEXT]) if not unicodedata.combining(c)
    )
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", plain)
    runs = re.findall(r"[^\W\d_]+|\d+", spaced.casefold())
    return tuple(word for run in runs for word in _split(run, known) or (run,))


@lru_cache(maxsize=2**14)
def _split(run: str, known: frozenset[str]) -> tuple[str, ...] | None:
    if run in known:
        return (run,)
    for end in range(len(run) - 1, 1, -1) if len(run) <= LONGEST_COMPOUND else ():
        if run[:end] in known and len(run) - end > 1 and (rest := _split(run[end:], known)):
            return run[:end], *rest
    return None

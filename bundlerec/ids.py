"""The user's ids as text, from whatever Python holds them in."""

from collections.abc import Iterable
from typing import Any

from bundlerec.errors import UserError
from bundlerec.settings import plain_value

MAX_ID_LENGTH = 256


def as_utf8(word: str) -> str:
    """Under an ASCII locale Python cannot decode a command's arguments, and ids are stored as UTF-8."""
    return word.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def _id_text(value: Any) -> str:
    if isinstance(value := value.as_py() if hasattr(value, "as_py") else plain_value(value), list):
        raise UserError("ids come in a flat list, and these are nested")
    if not (isinstance(value, float) and value.is_integer()):
        return str(value)
    if abs(value) >= 2**53:
        raise UserError(f"the id {value} is a float, too long to be exact: give it as text")
    return str(int(value))


def id_list(ids: Any) -> list[str]:
    """As text and without repeats. A lone id is a list of one."""
    values: Any = ids.tolist() if hasattr(ids, "tolist") else ids
    lone = isinstance(values, str) or not isinstance(values, Iterable)
    names = list(dict.fromkeys(v if type(v) is str else _id_text(v) for v in ([values] if lone else values)))
    names = [name if name.isascii() else as_utf8(name) for name in names]
    if (longest := max(map(len, names), default=0)) > MAX_ID_LENGTH:
        raise UserError(f"an id has {longest:,} characters, and the limit is {MAX_ID_LENGTH}")
    return names

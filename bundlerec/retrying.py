"""Trying again what a network can make fail."""

import time
from collections.abc import Callable
from typing import TypeVar
from urllib.error import HTTPError

T = TypeVar("T")
PAUSES = (0.1, 0.3, 1, 3, 10)  # seconds


class Damaged(Exception):
    """What arrived is not what was sent."""


def _is_lasting(error: Exception) -> bool:
    if isinstance(error, HTTPError):
        return error.code < 500 and error.code not in (408, 429)
    return isinstance(error, FileNotFoundError | PermissionError) or "Credentials" in type(error).__name__


def retried(action: Callable[[], T]) -> T:
    """The last error is raised, and so is at once one that says that the file is missing or forbidden."""
    for pause in PAUSES:
        try:
            return action()
        except Exception as error:
            if _is_lasting(error):
                raise
        time.sleep(pause)
    return action()

"""Errors that are the user's to fix."""

from collections.abc import Iterable


class UserError(Exception):
    """Bad input or settings. The command line prints the message alone and exits with status 2."""


class DivergedError(UserError):
    """Training produced a number that is not finite."""


class NewerFormatError(UserError):
    """What is stored is not damaged, but this version cannot read it."""


class Stopped(BaseException):
    """A signal ended the job, and no work is lost. Like `KeyboardInterrupt`, it is no mistake."""


def check_given_once(words: Iterable[str]) -> None:
    """Refuse `key=value` words that give one key two values, of which one would be lost."""
    seen: dict[str, str] = {}
    for word in words:
        key, _, value = word.partition("=")
        if seen.setdefault(key := key.lstrip("+"), value) != value:
            raise UserError(f"{key} is given twice, with different values: give it once")

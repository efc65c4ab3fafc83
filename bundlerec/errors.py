"""Errors that are the user's to fix."""


class UserError(Exception):
    """Bad input or settings. The command line prints the message alone and exits with status 2."""


class DivergedError(UserError):
    """Training produced a number that is not finite."""

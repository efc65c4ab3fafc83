"""Errors that are the user's to fix."""


class UserError(Exception):
    """Bad input or settings. The command line prints the message alone and exits with status 2."""


class DivergedError(UserError):
    """Training produced a number that is not finite."""


class NewerFormatError(UserError):
    """What is stored is not damaged, but this version cannot read it."""


class Stopped(BaseException):
    """A signal ended the job, and no work is lost. Like `KeyboardInterrupt`, it is no mistake."""

"""Errors that the user can fix."""


class UsageError(ValueError):
    """Bad input. Commands print the message as one line and exit with status 2."""


class Diverged(ArithmeticError):
    """A model produced NaN or infinity. Commands print the message and exit with status 1."""

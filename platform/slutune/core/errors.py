"""Exceptions that the command line prints as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class SlutuneError(Exception):
    """Base class of the errors that slutune reports to its caller."""


class UserError(SlutuneError):
    """Invalid input (exit status 2). The message states the value, the rule and the fix."""


class SweepError(SlutuneError):
    """Failure of a sweep whose input is valid (exit status 1)."""


class StorageError(SweepError, OSError):
    """Failure of a disk, an object store or a database. It never marks a trial as failed."""


class DeviceError(SweepError):
    """A worker's GPU is unusable. It never marks a trial as failed."""


class SweepInterruptedError(SlutuneError):
    """Requested stop of a sweep (exit status 130). Running the sweep again resumes it."""

    def __str__(self) -> str:
        return "The sweep was stopped. Running it again resumes it."


def suggest_name(unknown_name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid name, or lists all if none is close."""
    names = list(valid_names)
    if close_matches := get_close_matches(str(unknown_name).lower(), names, n=1):
        return f"Did you mean '{close_matches[0]}'?"
    return f"Choose from: {', '.join(names)}."

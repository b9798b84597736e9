"""The exceptions, and how one that is raised inside a call comes out of it."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class Error(Exception):
    """A failure of a call. That of a collective call is the same on every rank."""

    #: Whether a failed load may have changed the state, which must then be loaded again.
    state_modified: bool = False


class NotFoundError(Error, FileNotFoundError):
    """There is no finished checkpoint at the path."""


class ExistsError(Error, FileExistsError):
    """The path holds a checkpoint, and `overwrite` is off."""


class CorruptError(Error):
    """A file of the checkpoint is damaged or missing."""


class MismatchError(Error):
    """The checkpoint does not match the state, or a tensor changed during a deferred save."""


class ArgumentError(Error, ValueError, TypeError):
    """The state, the path or an option is wrong, or the ranks disagree on one."""


class UnsupportedError(Error, NotImplementedError):
    """A kind of file, tensor or wrapper that Shardkeep does not handle."""


class StorageError(Error, OSError):
    """The store or a transport failed, or another job got in the way."""


class TimeoutError(Error, builtins.TimeoutError):
    """A rank is absent, dead, stuck or interrupted."""


# By absl::StatusCode.
_UNKNOWN = 2
_CLASSES: dict[int, type[Error]] = {
    3: ArgumentError,
    4: TimeoutError,
    5: NotFoundError,
    6: ExistsError,
    7: StorageError,
    8: StorageError,
    9: MismatchError,
    10: StorageError,
    12: UnsupportedError,
    14: StorageError,
    15: CorruptError,
}
_CODES = {kind: code for code, kind in _CLASSES.items()}


def from_status(code: int, message: str, state_modified: bool) -> Error:
    error = _CLASSES.get(code, Error)(message)
    error.state_modified = state_modified
    return error


@dataclass
class _Raised:
    cause: BaseException | None = None
    interruption: BaseException | None = None


_noted: ContextVar[_Raised | None] = ContextVar("noted", default=None)


def note_interruption(error: BaseException) -> None:
    """Keeps what a signal handler has raised, for the call to end with."""
    if (noted := _noted.get()) and noted.interruption is None:
        noted.interruption = error


def note(error: BaseException) -> tuple[int, str]:
    """Keeps what Python code has raised under the engine. Returns the status that stands for it."""
    if isinstance(error, Error):
        return _CODES.get(type(error), _UNKNOWN), str(error)
    if not isinstance(error, Exception):
        note_interruption(error)
    elif (noted := _noted.get()) and noted.cause is None:
        noted.cause = error
    return _UNKNOWN, f"{type(error).__name__}: {error}"


@contextmanager
def in_engine() -> Iterator[None]:
    """Goes around each call of the extension."""
    noted = _Raised()
    token = _noted.set(noted)
    try:
        yield
    except Error as error:
        if noted.interruption is None:
            raise error from noted.cause
    finally:
        _noted.reset(token)
    if noted.interruption is not None:
        raise noted.interruption

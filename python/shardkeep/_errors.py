"""The public exceptions, and their translation to and from the engine's status codes.

The extension calls `from_status` to raise a failed status. When Python code that it has called
raises, it calls `note`, so that the failure can reach every rank as a status.
"""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


class Error(Exception):
    """The base class of Shardkeep's errors. A collective call raises the same error on every rank.

    A plain Error usually stands for an exception from your own object or callback. On the rank that
    raised that exception, it is the `__cause__`.

    Attributes:
        state_modified: True if a failed load may have changed the state, which must then be loaded
            again. False if the state is as it was.
    """

    state_modified: bool = False


class NotFoundError(Error, FileNotFoundError):
    """There is no finished checkpoint at the path."""


class ExistsError(Error, FileExistsError):
    """The path is taken and `overwrite` is off, or a job that has not resumed saves an old step."""


class CorruptError(Error):
    """A file of the checkpoint is damaged or missing."""


class MismatchError(Error):
    """The checkpoint does not fit the state.

    Also raised when a run's newest checkpoint is in doubt, and when a tensor changes during a
    deferred save.
    """


class ArgumentError(Error, ValueError, TypeError):
    """The state, the path or an option is wrong, or the ranks disagree on one."""


class UnsupportedError(Error, NotImplementedError):
    """Shardkeep does not handle this kind of file, tensor or wrapper."""


class StorageError(Error, OSError):
    """Storage or the transport between ranks failed, or another job got in the way."""


class TimeoutError(Error, builtins.TimeoutError):
    """A rank is absent, dead, stuck or interrupted."""


# The numbers are those of absl::StatusCode. Any other code becomes a plain Error.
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
    """The exception for a failed status of the engine. Called by the extension."""
    error = _CLASSES.get(code, Error)(message)
    error.state_modified = state_modified
    return error


@dataclass
class _Raised:
    """The exceptions that Python code has raised during one call of the extension.

    `cause` is the first ordinary exception. `interruption` is the first that must end the call as
    it is, such as KeyboardInterrupt.
    """

    cause: BaseException | None = None
    interruption: BaseException | None = None


_noted: ContextVar[_Raised | None] = ContextVar("noted", default=None)


def note_interruption(error: BaseException) -> None:
    """Keeps an exception from a signal handler, which `in_engine` raises when the call ends."""
    if (noted := _noted.get()) and noted.interruption is None:
        noted.interruption = error


def note(error: BaseException) -> tuple[int, str]:
    """Returns the status code and message for an exception that reached the extension.

    The exception itself is kept, for `in_engine` to raise or to attach as the cause.
    """
    if isinstance(error, Error):
        return _CODES.get(type(error), _UNKNOWN), str(error)
    if not isinstance(error, Exception):
        note_interruption(error)
    elif (noted := _noted.get()) and noted.cause is None:
        noted.cause = error
    return _UNKNOWN, f"{type(error).__name__}: {error}"


@contextmanager
def in_engine() -> Iterator[None]:
    """Wraps each call of the extension, to bring back the exceptions that `note` has kept.

    The program's own exception becomes the `__cause__` of the Error. An interruption, such as
    KeyboardInterrupt, is raised in place of the Error.
    """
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

"""Makes a failure reach every rank, as both a shardkeep.Error and DCP's CheckpointException."""

import functools
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

import shardkeep as sk

# Programs tell DCP's failures apart by their words, so a message starts with the same words.
_DCP_WORDS = (
    (sk.ExistsError, "", "Checkpoint already exists"),
    (sk.MismatchError, "it lacks '", "Missing key in checkpoint state_dict"),
    (sk.MismatchError, r"saved as \w+ (\[.*?\]) but wanted as \w+ (?!\1)\[", "Size mismatch"),
)


@functools.cache
def _class_for(kind: Any) -> Any:
    """The subclass of `kind` that is also a CheckpointException."""
    members = {
        "__module__": __package__,
        "__init__": Exception.__init__,
        "__str__": lambda self: str(self.args[0]),
        "__reduce__": lambda self: (_make, (kind, str(self), self.state_modified)),
    }
    return type(kind.__name__, (kind, CheckpointException), members)


def _make(kind: Any, message: str, state_modified: bool, cause: Any = None) -> Any:
    error = _class_for(kind)(message)
    error.state_modified = state_modified
    own = cause or kind(message)
    rank = dist.get_rank() if dist.is_initialized() else 0
    error._failures = {rank: (own, traceback.extract_tb(own.__traceback__))}
    error.__cause__ = cause
    return error


def catchable(error: Any) -> Any:
    """An error that says what `error` does, and is both an Error and a CheckpointException."""
    if not isinstance(error, sk.Error):
        both = _make(sk.Error, str(error), True, error)
        both._failures = error.failures
        return both
    if isinstance(error, CheckpointException):
        return error
    message = str(error)
    for kind, pattern, words in _DCP_WORDS:
        if isinstance(error, kind) and re.search(pattern, message):
            message = f"{words}: {message}"
    return _make(type(error), message, error.state_modified, error.__cause__)


@contextmanager
def as_dcp_fails() -> Iterator[None]:
    """Wraps each public call, so that either kind of `except` catches its failure."""
    try:
        yield
    except (sk.Error, CheckpointException) as error:
        both = catchable(error)
        raise both.with_traceback(error.__traceback__) from both.__cause__


class _Failing:
    """A state that fails the collective call that it is given to."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def state_dict(self) -> Any:
        raise self._error

    def load_state_dict(self, state: Any) -> None:
        raise self._error


@contextmanager
def before(call: Callable[[Any], object]) -> Iterator[None]:
    """Wraps a rank's own work ahead of the collective `call`, which takes a state.

    A rank whose work fails makes the call with a state that fails it for all ranks. Work that
    succeeds costs no message.
    """
    try:
        yield
    except Exception as error:
        call(_Failing(error))
        raise


@contextmanager
def together(group: Any) -> Iterator[None]:
    """Wraps a rank's own work, and then waits for the other ranks. All fail if one does."""
    meet = functools.partial(sk.gather, group=group)
    with before(meet):
        yield
    meet({})

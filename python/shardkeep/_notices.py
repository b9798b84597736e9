"""Turns the engine's warnings and log lines into Python's. The extension calls `warn` and `log`."""

import logging
import sys
import warnings
from types import FrameType


class CheckpointWarning(UserWarning):
    """A warning about a call that succeeded, or about a save that failed in the background.

    If a warnings filter turns it into an error, it is printed instead of raised, so that all ranks
    stay in step.
    """


def warn(message: str) -> None:
    """Issues a CheckpointWarning, attributed to the first caller outside this package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in (
        "shardkeep",
        "contextlib",
    ):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, CheckpointWarning, stacklevel=level if frame else 1)
    except CheckpointWarning:
        # A filter has made the warning an error. Raising it on this rank alone would leave the
        # other ranks waiting.
        print(f"shardkeep: warning: {message}", file=sys.stderr)


def log(line: str) -> None:
    logging.getLogger("shardkeep").info("%s", line)

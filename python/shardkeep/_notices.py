"""Where the engine's warnings and log lines go."""

import logging
import sys
import warnings
from types import FrameType


class CheckpointWarning(UserWarning):
    """Something about a call that did succeed, or a failure in the background."""


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("shardkeep."):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(message, CheckpointWarning, stacklevel=level if frame else 1)
    except CheckpointWarning:
        # A filter has made it an error, which would part this rank from the others.
        print(f"shardkeep: warning: {message}", file=sys.stderr)


def log(line: str) -> None:
    logging.getLogger("shardkeep").info("%s", line)

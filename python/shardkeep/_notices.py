"""Where the engine's warnings and log lines go."""

import logging
import sys
import warnings
from types import FrameType


class CheckpointWarning(UserWarning):
    """Something about a call that did succeed, or a failure in the background. Given on rank 0."""


def warn(message: str) -> None:
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == "shardkeep":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level if frame else 1)


def log(line: str) -> None:
    logging.getLogger("shardkeep").info("%s", line)

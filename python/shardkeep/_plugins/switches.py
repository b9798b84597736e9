"""The environment variables that every plug-in obeys."""

import os
from typing import NamedTuple

import shardkeep as sk


class TierSettings(NamedTuple):
    folder: str
    every: int
    mirrors: int


def _count(variable: str, least: int) -> int:
    text = os.environ.get(variable, "").strip() or "1"
    if not text.isdecimal() or int(text) < least:
        raise sk.ArgumentError(f"{variable} must be a whole number from {least} on, not {text!r}")
    return int(text)


def local_tier_settings() -> TierSettings | None:
    """The local tier that the user has asked for, if any."""
    if not (folder := os.environ.get("SHARDKEEP_LOCAL")):
        return None
    return TierSettings(folder, _count("SHARDKEEP_LOCAL_EVERY", 1), _count("SHARDKEEP_MIRRORS", 0))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def wants_stock_saves() -> bool:
    """Whether the framework's own code is to write every checkpoint, as on the way back to it."""
    return _is_set("SHARDKEEP_STOCK_SAVES")


def allows_pickle(weights_only: bool | None = None) -> bool:
    """Whether the user has opted in to unpickling, in one of the ways that `torch.load` takes."""
    if weights_only is None:
        return _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    return not weights_only

"""The environment variables that every plug-in obeys."""

import os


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

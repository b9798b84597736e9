"""Sharded checkpoints for PyTorch: save on any ranks, load on any others.

    import shardkeep as sk

    sk.save({"model": model, "optim": optimizer}, "checkpoint")
    sk.load({"model": model, "optim": optimizer}, "checkpoint")

A state is a dict of models, optimizers, schedulers, tensors and plain values. A `Checkpointer`
looks after all the checkpoints of a training run.

Most calls are collective: every rank makes them, in the same order, and they succeed or fail on all
ranks alike. Each call's help says whether it is collective. Errors are subclasses of `Error`.

Without torch, only `read`, `inspect`, `convert`, `copy`, `verify`, `diff`, `list_checkpoints` and
`prune` are there, with the classes that they take and return. `read` then gives NumPy arrays.
"""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from shardkeep._errors import (
    ArgumentError,
    CorruptError,
    Error,
    ExistsError,
    MismatchError,
    NotFoundError,
    StorageError,
    TimeoutError,
    UnsupportedError,
)
from shardkeep._extension import HAS_TORCH as _HAS_TORCH
from shardkeep._extension import VERSION as __version__
from shardkeep._notices import CheckpointWarning
from shardkeep._options import ExportRules, LoadRules
from shardkeep._ranks import ALONE
from shardkeep._reports import (
    CheckpointInfo,
    Label,
    LoadReport,
    Mismatch,
    ResumeResult,
    SaveReport,
    Timing,
)
from shardkeep._state.markers import PerRank
from shardkeep._stores import Location, S3Store
from shardkeep._tool_reports import (
    CopyReport,
    Difference,
    DiffReport,
    Distance,
    KeyInfo,
    TensorStats,
    VerifyReport,
)
from shardkeep._tools import convert, copy, diff, inspect, list_checkpoints, prune, read, verify
from shardkeep._values.codec import Opaque

__all__ = [
    "ALONE",
    "ArgumentError",
    "Callbacks",
    "CheckpointInfo",
    "CheckpointWarning",
    "Checkpointer",
    "CopyReport",
    "CorruptError",
    "DiffReport",
    "Difference",
    "Distance",
    "Error",
    "ExistsError",
    "ExportRules",
    "KeyInfo",
    "Label",
    "LoadReport",
    "LoadRules",
    "Location",
    "Mismatch",
    "MismatchError",
    "ModelState",
    "NotFoundError",
    "Opaque",
    "OptimizerState",
    "PerRank",
    "ResumableLoader",
    "ResumeResult",
    "RngState",
    "S3Store",
    "SaveHandle",
    "SaveReport",
    "Sharded",
    "StorageError",
    "TensorStats",
    "TimeoutError",
    "Timing",
    "UnsupportedError",
    "VerifyReport",
    "__version__",
    "async_save",
    "convert",
    "copy",
    "diff",
    "export",
    "finish_saves",
    "gather",
    "inspect",
    "list_checkpoints",
    "load",
    "preemption_signal",
    "prune",
    "read",
    "reshard",
    "save",
    "scatter",
    "verify",
]

if _TYPE_CHECKING or _HAS_TORCH:
    from shardkeep._adapters.generators import RngState
    from shardkeep._api import (
        SaveHandle,
        async_save,
        export,
        finish_saves,
        gather,
        load,
        reshard,
        save,
        scatter,
    )
    from shardkeep._checkpointer import Callbacks, Checkpointer, preemption_signal
    from shardkeep._resumable_loader import ResumableLoader
    from shardkeep._state.markers import ModelState, OptimizerState, Sharded
else:
    _NEED_TORCH = frozenset(__all__) - globals().keys()
    __all__ = [name for name in __all__ if name not in _NEED_TORCH]

    def __getattr__(name: str) -> object:
        if name in _NEED_TORCH:
            raise ImportError(f"shardkeep.{name} needs torch, which is not installed", name="torch")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


# Give each public class the module "shardkeep". Tracebacks, help(), pickles and checkpoints then
# have the name that users write, whichever private module defines the class.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__

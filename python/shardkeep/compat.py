"""torch.distributed.checkpoint's three calls, with its arguments, on Shardkeep's format.

    import shardkeep.compat as dcp

An argument that only tunes DCP is accepted and has no effect. One that would change the result in
a way that Shardkeep cannot is refused by name. Other names, such as `dcp.FileSystemWriter`, are
torch's own.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from typing import Any

import shardkeep as sk
from shardkeep._introspection import if_imported, is_instance, type_name
from shardkeep._options import Path

__all__ = ["async_save", "load", "save"]

_DCP = "torch.distributed.checkpoint"
# Those of its own that would write or read its format.
_NOT_PASSED_ON = ("save_state_dict", "load_state_dict")


def __getattr__(name: str) -> Any:
    if name.startswith("__") or name in _NOT_PASSED_ON:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_DCP), name)


def _refuse(argument: str, reason: str) -> sk.Error:
    return sk.UnsupportedError(f"`{argument}` cannot be honoured: {reason}")


def _check_stock(argument: str, value: Any, *kinds: str) -> None:
    """A subclass may do anything, and none of its methods would be called."""
    if value is not None and type(value) not in [if_imported(_DCP, kind) for kind in kinds]:
        raise _refuse(argument, f"it is a {type_name(value)}, and not a {' or '.join(kinds)}")


def _path(checkpoint_id: Path | None, argument: str, storage: Any) -> Any:
    if checkpoint_id:
        return checkpoint_id
    if storage is None:
        raise sk.ArgumentError(f"either `checkpoint_id` or `{argument}` must be given")
    return storage.path


def _common(process_group: Any, no_dist: bool, allow_pickle: bool) -> dict[str, Any]:
    group = sk.ALONE if no_dist else process_group
    return {"group": group, "allow_pickle": allow_pickle, "_by_position": True}


def _save_arguments(
    checkpoint_id: Path | None, writer: Any, planner: Any, use_collectives: bool
) -> dict[str, Any]:
    _check_stock("storage_writer", writer, "FileSystemWriter")
    _check_stock("planner", planner, "DefaultSavePlanner")
    if not use_collectives:
        raise _refuse("use_collectives=False", "the ranks commit a checkpoint together")
    if writer is not None and writer.transforms.extensions:
        raise _refuse("storage_writer", "it has `_extensions`, and data is not transformed")
    if writer is not None and writer.serialization_format.name != "TORCH_SAVE":
        raise _refuse("storage_writer", "it has a `serialization_format`, and the format is fixed")
    path = _path(checkpoint_id, "storage_writer", writer)
    return {"path": path, "overwrite": writer is None or bool(writer.overwrite), "_as_dcp": True}


def save(
    state_dict: Any,
    storage_writer: Any = None,
    *,
    checkpoint_id: Path | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
) -> sk.SaveReport:
    """Collective. Overwrites, as DCP does, but keeps the old checkpoint until the new is whole."""
    return sk.save(
        state_dict,
        **_common(process_group, no_dist, allow_pickle),
        **_save_arguments(checkpoint_id, storage_writer, planner, use_collectives),
    )


class _Upload(Future[sk.SaveReport]):
    """A failure counts as told only once the caller has asked for it."""

    def __init__(self, handle: sk.SaveHandle) -> None:
        super().__init__()
        self._handle = handle
        self.set_running_or_notify_cancel()
        threading.Thread(target=self._watch, name="shardkeep").start()

    def _watch(self) -> None:
        try:
            self.set_result(self._handle._save.peek())
        except sk.Error as error:
            self.set_exception(error)

    def _mark_failure_seen(self, ask: Callable[[float | None], Any], timeout: float | None) -> Any:
        if super().exception(timeout) is not None:
            with contextlib.suppress(sk.Error):
                self._handle.result()
        return ask(0)

    def result(self, timeout: float | None = None) -> sk.SaveReport:
        report: sk.SaveReport = self._mark_failure_seen(super().result, timeout)
        return report

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error: BaseException | None = self._mark_failure_seen(super().exception, timeout)
        return error


def async_save(
    state_dict: Any,
    *,
    checkpoint_id: Path | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
) -> Any:
    """Collective. Returns a Future, or an AsyncSaveResponse for a stager that is asynchronous.

    Either way the state has been copied when it returns.
    """
    stock = [
        if_imported(f"{_DCP}.staging", kind) for kind in ("DefaultStager", "BlockingAsyncStager")
    ]
    if async_stager is not None and type(async_stager) not in stock:
        raise _refuse("async_stager", f"it is a {type_name(async_stager)}, and not a DefaultStager")
    upload = _Upload(
        sk.async_save(
            state_dict,
            **_common(process_group, no_dist, allow_pickle),
            **_save_arguments(checkpoint_id, storage_writer, planner, use_collectives),
        )
    )
    is_default = is_instance(async_stager, f"{_DCP}.staging", "DefaultStager")
    if not (is_default and async_stager._config.use_async_staging):
        return upload
    staged: Future[None] = Future()
    staged.set_result(None)
    return import_module(f"{_DCP}.state_dict_saver").AsyncSaveResponse(staged, upload)


def load(
    state_dict: Any,
    storage_reader: Any = None,
    *,
    checkpoint_id: Path | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Collective. In place. As with DCP, saved keys that the state lacks are ignored."""
    _check_stock("storage_reader", storage_reader, "FileSystemReader")
    _check_stock("planner", planner, "DefaultLoadPlanner")
    sk.load(
        state_dict,
        _path(checkpoint_id, "storage_reader", storage_reader),
        on_missing="report" if planner is not None and planner.allow_partial_load else "error",
        on_unexpected="report",
        **_common(process_group, no_dist, allow_pickle),
    )

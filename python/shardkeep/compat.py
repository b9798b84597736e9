"""Drop-in replacements for `save`, `async_save` and `load` of torch.distributed.checkpoint (DCP).

    import shardkeep.compat as dcp

The three calls take DCP's arguments and write Shardkeep's format. An argument that only tunes DCP
is accepted and has no effect. An argument that would change the result in a way that Shardkeep
cannot follow raises UnsupportedError. Other names, such as `dcp.FileSystemWriter`, are torch's own.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from typing import Any

import shardkeep as sk
from shardkeep._introspection import if_imported, is_instance, type_name
from shardkeep._options import Path, documents

__all__ = ["async_save", "load", "save"]

_DCP = "torch.distributed.checkpoint"
# DCP's older entry points. They are withheld, because they would use DCP's format unnoticed.
_NOT_PASSED_ON = ("save_state_dict", "load_state_dict")


class _DcpKeywords:
    """The keywords that all three calls have.

    Keys:
        checkpoint_id (default None): The checkpoint's folder. None takes the path of the storage
            writer or reader.
        process_group (default None): The ranks that make the call. None means all ranks of the job.
        no_dist (default False): Act as this process alone, whatever `process_group` says.
        allow_pickle (default False): Pickle values that Shardkeep cannot store otherwise, and
            unpickle them. DCP always does. Set this only for checkpoints that you trust.
    """


class _DcpSaveKeywords:
    """The keywords that both saves have.

    Keys:
        storage_writer (default None): A FileSystemWriter, of which the path and `overwrite` count.
            Subclasses, `_extensions` and another `serialization_format` are refused.
        planner (default None): A DefaultSavePlanner, which has no effect. Other planners are
            refused.
        use_collectives (default True): False is refused, because the ranks commit together.
    """


def __getattr__(name: str) -> Any:
    if name.startswith("__") or name in _NOT_PASSED_ON:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_DCP), name)


def _refuse(argument: str, reason: str) -> sk.Error:
    return sk.UnsupportedError(f"`{argument}` cannot be honoured: {reason}")


def _check_stock(argument: str, value: Any, *kinds: str) -> None:
    """Refuses all but DCP's own classes. The overrides of a subclass would never be called."""
    if value is not None and type(value) not in [if_imported(_DCP, kind) for kind in kinds]:
        raise _refuse(argument, f"it is a {type_name(value)}, and not a {' or '.join(kinds)}")


def _path(checkpoint_id: Path | None, argument: str, storage: Any) -> Any:
    if checkpoint_id:
        return checkpoint_id
    if storage is None:
        raise sk.ArgumentError(f"either `checkpoint_id` or `{argument}` must be given")
    return storage.path


def _common(process_group: Any, no_dist: bool, allow_pickle: bool) -> dict[str, Any]:
    """Translates the arguments that saves and loads share into Shardkeep's keywords."""
    group = sk.ALONE if no_dist else process_group
    return {"group": group, "allow_pickle": allow_pickle, "_by_position": True}


def _save_arguments(
    checkpoint_id: Path | None, writer: Any, planner: Any, use_collectives: bool
) -> dict[str, Any]:
    """Translates a save's arguments, and refuses those that cannot be honoured."""
    _check_stock("storage_writer", writer, "FileSystemWriter")
    _check_stock("planner", planner, "DefaultSavePlanner")
    if not use_collectives:
        raise _refuse("use_collectives=False", "the ranks commit a checkpoint together")
    # The writers of older releases of torch have neither of these two settings.
    if hasattr(writer, "transforms") and writer.transforms.extensions:
        raise _refuse("storage_writer", "it has `_extensions`, and data is not transformed")
    if hasattr(writer, "serialization_format") and writer.serialization_format.name != "TORCH_SAVE":
        raise _refuse("storage_writer", "it has a `serialization_format`, and the format is fixed")
    path = _path(checkpoint_id, "storage_writer", writer)
    return {"path": path, "overwrite": writer is None or bool(writer.overwrite), "_as_dcp": True}


@documents(_DcpSaveKeywords, _DcpKeywords)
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
    """Saves a checkpoint in Shardkeep's format. Every rank must make the call.

    Like DCP, this overwrites a checkpoint at the path. Unlike DCP, it keeps the old checkpoint
    until the new one is whole.

    Args:
        state_dict: A dict of tensors, plain values and objects with a `state_dict`.

    Returns:
        A shardkeep.SaveReport.

    Raises:
        shardkeep.UnsupportedError: An argument cannot be honoured.
        shardkeep.Error: Another subclass, as in `shardkeep.save`.
    """
    return sk.save(
        state_dict,
        **_common(process_group, no_dist, allow_pickle),
        **_save_arguments(checkpoint_id, storage_writer, planner, use_collectives),
    )


class _Upload(Future[sk.SaveReport]):
    """The Future that `async_save` returns, which a thread completes when the save ends.

    That thread only peeks at the result. A failure counts as seen once the program calls `result`
    or `exception`, and until then it also fails the next save.
    """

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


@documents(_DcpSaveKeywords, _DcpKeywords)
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
    """Starts a save in the background. Every rank must make the call.

    The state has been copied when the call returns. A checkpoint at the path is overwritten, as in
    `save`.

    Args:
        state_dict: A dict of tensors, plain values and objects with a `state_dict`.
        async_checkpointer_type (default None): Has no effect. The save always runs on threads.
        async_stager (default None): A DefaultStager or a BlockingAsyncStager, which only decides
            the type of the result. Other stagers are refused.

    Returns:
        A Future of the shardkeep.SaveReport. For a DefaultStager with `use_async_staging`, DCP's
            AsyncSaveResponse, whose `upload_completion` is that Future.

    Raises:
        shardkeep.UnsupportedError: An argument cannot be honoured.
        shardkeep.Error: Another subclass, as in `shardkeep.async_save`.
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


@documents(_DcpKeywords)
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
    """Loads a checkpoint of Shardkeep or of DCP, in place. Every rank must make the call.

    As with DCP, saved keys that `state_dict` lacks are ignored.

    Args:
        state_dict: The dict to fill.
        storage_reader (default None): A FileSystemReader, of which only the path counts. Other
            readers are refused.
        planner (default None): A DefaultLoadPlanner. With its `allow_partial_load`, keys that were
            not saved are no error. Other planners are refused.

    Raises:
        shardkeep.UnsupportedError: An argument cannot be honoured.
        shardkeep.Error: Another subclass, as in `shardkeep.load`.
    """
    _check_stock("storage_reader", storage_reader, "FileSystemReader")
    _check_stock("planner", planner, "DefaultLoadPlanner")
    sk.load(
        state_dict,
        _path(checkpoint_id, "storage_reader", storage_reader),
        on_missing="report" if planner is not None and planner.allow_partial_load else "error",
        on_unexpected="report",
        **_common(process_group, no_dist, allow_pickle),
    )

"""The public calls that save, load, export, and move state between ranks.

Each call puts its arguments in a dict and hands that to the extension unchecked. The extension
checks them, so that one rank's mistake raises on every rank instead of leaving the others waiting.
"""

from typing import Any, Literal

from typing_extensions import Unpack

from shardkeep._assets import configs_in
from shardkeep._deferred_saves import hold_steps
from shardkeep._dispatch import open_call
from shardkeep._errors import in_engine
from shardkeep._extension import core
from shardkeep._options import (
    AsyncSaveOptions,
    ExportOptions,
    GatherOptions,
    LoadOptions,
    Path,
    SingleSaveOptions,
    documents,
)
from shardkeep._ranks import ranks_of
from shardkeep._reports import LoadReport, SaveReport


class SaveHandle:
    """A save that runs in the background, from `async_save` or `Checkpointer.save`.

    No method is collective. Dropping the handle does not stop the save.
    """

    def __init__(self, save: core.SaveHandle) -> None:
        """Wraps the extension's handle `save`. Programs do not make handles themselves."""
        self._save = save

    def wait_staged(self) -> None:
        """Waits until the save has copied every tensor, so that the state may change.

        Only a `deferred` save can still be copying, and an optimizer's step waits by itself.
        """
        with in_engine():
            self._save.wait_staged()

    def done(self) -> bool:
        """Whether `result` would return at once.

        Ranks may get different answers, so do not let the answer decide on a collective call.
        """
        return self._save.done()

    def result(self) -> SaveReport:
        """Waits until the checkpoint is committed, and returns the save's report.

        Raises:
            Error: What `save` would have raised, such as StorageError. Every rank gets the same.
        """
        with in_engine():
            return self._save.result()


@documents(SingleSaveOptions)
def save(
    state: Any, path: Path, *, overwrite: bool = False, **options: Unpack[SingleSaveOptions]
) -> SaveReport:
    """Saves the states of all ranks as one checkpoint. Every rank must make the call.

    After success the checkpoint is durable. After an error or a crash, the folder holds either what
    it held before or the whole new checkpoint.

    Args:
        state: A dict of models, optimizers, schedulers, tensors and plain values, or one object
            with a `state_dict`. Ranks may have different keys.
        path: The checkpoint's folder, which all ranks must share: a path, a URL or a `Location`.
        overwrite (default False): Replace a checkpoint at `path`. The old checkpoint stays whole
            until the new one is.

    Returns:
        A SaveReport.

    Raises:
        ExistsError: `path` is taken, and `overwrite` is off.
        ArgumentError: The state, the path or an option is wrong, or the ranks disagree on one.
        UnsupportedError: The state holds a kind of tensor or wrapper that cannot be saved.
        StorageError: Writing failed.
        TimeoutError: A rank is absent or stuck.
    """
    given = dict(options, path=path, overwrite=overwrite)
    with open_call(state, given) as call:
        return core.save(call, state, given)


@documents(AsyncSaveOptions)
def async_save(
    state: Any, path: Path, *, overwrite: bool = False, **options: Unpack[AsyncSaveOptions]
) -> SaveHandle:
    """Starts a save in the background. Every rank must make the call.

    The call returns once this rank has copied what it is to write, and the state may then change.
    One save runs at a time, so the call first waits for the previous one.

    Args:
        state: What to save, as in `save`.
        path: The checkpoint's folder, which all ranks must share: a path, a URL or a `Location`.
        overwrite (default False): Replace a checkpoint at `path`, as in `save`.

    Returns:
        A SaveHandle, whose `result` gives the report or raises a failure to write. Unless every
            rank has asked for that result, such a failure also fails the next save.

    Raises:
        ExistsError: `path` is taken, and `overwrite` is off.
        ArgumentError: The state, the path or an option is wrong, or the ranks disagree on one.
        TimeoutError: A rank is absent or stuck.
    """
    given = dict(options, path=path, overwrite=overwrite)
    with open_call(state, given) as call:
        started = core.async_save(call, state, given)
        hold_steps(call.deferred_optimizers, started)
        return SaveHandle(started)


def finish_saves(*, group: Any = None) -> None:
    """Waits for the background save, and frees the buffers kept for the next one.

    This rank may make the call alone.

    Args:
        group (default None): The `group` that was given to `async_save`.

    Raises:
        Error: The failure of a background save that this rank has not been told of.
    """
    with in_engine():
        core.finish_saves(ranks_of(group).communicator)


@documents(LoadOptions)
def load(state: Any, path: Path, **options: Unpack[LoadOptions]) -> LoadReport:
    """Loads a checkpoint into `state`, in place. Every rank must make the call.

    The checkpoint may have been saved by any number of ranks, with any sharding. Keys, shapes and
    dtypes are checked on all ranks before anything changes. After an error, `state` is as it was
    unless the error's `state_modified` is True.

    Args:
        state: What to fill, with the keys that were saved, as in `save`. It may leave out top-level
            parts, such as the optimizer.
        path: A checkpoint of Shardkeep, torch.save, safetensors, Hugging Face or
            torch.distributed.checkpoint. A run folder means its newest checkpoint.

    Returns:
        A LoadReport.

    Raises:
        NotFoundError: There is no finished checkpoint at `path`.
        MismatchError: The checkpoint does not fit `state`.
        CorruptError: A file of the checkpoint is damaged or missing.
        ArgumentError: The state, the path or an option is wrong, or the ranks disagree on one.
        UnsupportedError: The checkpoint is of a newer or unknown format.
        StorageError: Reading failed.
        TimeoutError: A rank is absent or stuck.
    """
    given = dict(options, path=path)
    with open_call(state, given, loads=True) as call:
        return core.load(call, state, given)


@documents(ExportOptions)
def export(
    state: Any,
    path: Path,
    *,
    format: Literal["safetensors", "hf", "torch", "dcp"] | None = None,
    overwrite: bool = False,
    **options: Unpack[ExportOptions],
) -> SaveReport:
    """Writes the states of all ranks in another tool's format. Every rank must make the call.

    Tensors are streamed, so no rank needs memory for the whole model. The result appears only when
    it is complete.

    Args:
        state: What to write, as in `save`. For "hf", `prefix` is by default the one part that has
            weights and is no optimizer, and the config of a transformers model is written too.
        path: The file or folder to write.
        format (default None): "safetensors", "torch" (a file for torch.load), "hf" (a folder for
            from_pretrained) or "dcp" (a folder for torch.distributed.checkpoint). None means
            "safetensors" for a path that ends in .safetensors, "torch" for .pt, .pth or .bin, and
            else "hf".
        overwrite (default False): Replace what is at `path`, in one step.

    Returns:
        A SaveReport.

    Raises:
        ExistsError: `path` is taken, and `overwrite` is off.
        UnsupportedError: The format cannot hold something in the state.
        Error: Another subclass, as in `save`.
    """
    given = dict(options, path=path, format=format, overwrite=overwrite)
    given["_configs"] = lambda: configs_in(state, given.get("prefix"))
    with open_call(state, given) as call:
        return core.export(call, state, given)


@documents(GatherOptions)
def gather(state: Any, **options: Unpack[GatherOptions]) -> dict[Any, Any] | None:
    """Collects the whole state on rank 0, without a disk. Every rank must make the call.

    Args:
        state: This rank's state, as in `save`.

    Returns:
        On rank 0, nested dicts with new, whole CPU tensors, as `read` would give after a save. On
            the other ranks, None.

    Raises:
        Error: A subclass, as in `save`.
    """
    given = dict(options)
    with open_call(state, given) as call:
        return core.gather(call, state, given)


@documents(LoadOptions)
def scatter(state: Any, full: Any, **options: Unpack[LoadOptions]) -> LoadReport:
    """Loads rank 0's whole tensors into every rank's shards. Every rank must make the call.

    No disk is used, and the rules of `load` apply.

    Args:
        state: What to fill in place, as in `load`.
        full: On rank 0, the values with whole tensors, such as the result of `gather` or `read`.
            The other ranks' argument is ignored.

    Returns:
        A LoadReport.

    Raises:
        MismatchError: `full` does not fit `state`.
        Error: Another subclass, as in `load`.
    """
    given = dict(options)
    with open_call(state, given, loads=True) as call:
        return core.scatter(call, state, full if call.communicator.rank == 0 else None, given)


@documents(LoadOptions)
def reshard(state: Any, source: Any, **options: Unpack[LoadOptions]) -> LoadReport:
    """Copies a live state into one with another sharding. Every rank must make the call.

    The result is that of a save of `source` and a load into `state`, but no disk is used.

    Args:
        state: What to fill in place, as in `load`. None on a rank that only sends.
        source: What to copy from, as in `save`. None on a rank that only receives.

    Returns:
        A LoadReport.

    Raises:
        MismatchError: `source` does not fit `state`.
        Error: Another subclass, as in `load`.
    """
    given = dict(options)
    with open_call(state, given, loads=True) as call:
        return core.reshard(call, state, source, given)

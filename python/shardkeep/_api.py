"""Saving, loading, exporting, and moving state between ranks."""

from collections.abc import Iterable
from typing import Any, Literal

from typing_extensions import Unpack

from shardkeep._assets import configs_in
from shardkeep._deferred_saves import hold_steps
from shardkeep._dispatch import open_call
from shardkeep._errors import in_engine
from shardkeep._extension import core
from shardkeep._options import (
    BackgroundOptions,
    ConvertOptions,
    ExportOptions,
    Format,
    GatherOptions,
    LoadOptions,
    Path,
    ReadOptions,
    SaveOptions,
)
from shardkeep._ranks import ALONE, ranks_of
from shardkeep._reports import LoadReport, SaveReport


class SaveHandle:
    """A save in the background. No method is collective, and dropping it does not stop the save."""

    def __init__(self, save: core.SaveHandle) -> None:
        self._save = save

    def wait_staged(self) -> None:
        """Waits until every tensor may change. An optimizer's step does that by itself."""
        with in_engine():
            self._save.wait_staged()

    def done(self) -> bool:
        """Whether `result` would return at once. Ranks may differ, so do not branch on it."""
        return self._save.done()

    def result(self) -> SaveReport:
        """Waits for the commit. Raises what `save` would have."""
        with in_engine():
            return self._save.result()


def save(
    state: Any, path: Path, *, overwrite: bool = False, **options: Unpack[SaveOptions]
) -> SaveReport:
    """Collective. Saves the ranks' states as one checkpoint, in a folder that all of them share.

    After success it is durable. After an error or a crash, the folder holds what it held before, or
    the new checkpoint, whole.
    """
    given = dict(options, path=path, overwrite=overwrite)
    with open_call(state, given) as call:
        return core.save(call, state, given)


def async_save(
    state: Any, path: Path, *, overwrite: bool = False, **options: Unpack[BackgroundOptions]
) -> SaveHandle:
    """Collective. As `save`, but returns once this rank has copied what it is to write.

    With `deferred`, it returns before the optimizers' parameters and state are copied, and their
    next step waits for that. A failure that not every rank has asked for fails the next save.
    """
    given = dict(options, path=path, overwrite=overwrite)
    with open_call(state, given) as call:
        started = core.async_save(call, state, given)
        hold_steps(call.deferred_optimizers, started)
        return SaveHandle(started)


def finish_saves(*, group: Any = None) -> None:
    """Not collective. Waits for the background save, and frees the memory kept for the next."""
    with in_engine():
        core.finish_saves(ranks_of(group).communicator)


def load(state: Any, path: Path, **options: Unpack[LoadOptions]) -> LoadReport:
    """Collective. Loads a checkpoint into `state`, in place, whatever ranks and layouts saved it.

    Keys, shapes and dtypes are checked on all ranks before anything changes. After an error,
    `state` is as it was unless the error's `state_modified` says otherwise.
    """
    given = dict(options, path=path)
    with open_call(state, given, loads=True) as call:
        return core.load(call, state, given)


def read(
    path: Path, keys: Iterable[str] | None = None, **options: Unpack[ReadOptions]
) -> dict[Any, Any]:
    """Not collective. The saved tree, or what lies under these dotted names, with whole tensors."""
    given = dict(options, path=path, keys=keys)
    with open_call(None, given, ranks_of(ALONE)) as call:
        return core.read(call, given)


def export(
    state: Any,
    path: Path,
    *,
    format: Literal["safetensors", "hf", "torch", "dcp"] | None = None,
    overwrite: bool = False,
    **options: Unpack[ExportOptions],
) -> SaveReport:
    """Collective. Writes the ranks' states in another tool's format, in bounded memory.

    Without a `format`, that is as the path's extension says, or else a Hugging Face folder, which
    gets the config of a transformers model. The result appears only when it is complete.
    """
    given = dict(options, path=path, format=format, overwrite=overwrite)
    given["_configs"] = lambda: configs_in(state, given.get("prefix"))
    with open_call(state, given) as call:
        return core.export(call, state, given)


def convert(
    src: Path,
    dst: Path,
    *,
    format: Format | None = None,
    overwrite: bool = False,
    **options: Unpack[ConvertOptions],
) -> SaveReport:
    """Collective. As `export`, from any checkpoint. The format is by default Shardkeep's own."""
    given = dict(options, src=src, dst=dst, format=format, overwrite=overwrite)
    with open_call(None, given) as call:
        return core.convert(call, given)


def gather(state: Any, **options: Unpack[GatherOptions]) -> dict[Any, Any] | None:
    """Collective. On rank 0, the whole job's state as `read` would return it. Elsewhere, None."""
    given = dict(options)
    with open_call(state, given) as call:
        return core.gather(call, state, given)


def scatter(state: Any, full: Any, **options: Unpack[LoadOptions]) -> LoadReport:
    """Collective. Loads rank 0's `full`, which has whole tensors, into every rank's `state`."""
    given = dict(options)
    with open_call(state, given, loads=True) as call:
        return core.scatter(call, state, full if call.communicator.rank == 0 else None, given)


def reshard(state: Any, source: Any, **options: Unpack[LoadOptions]) -> LoadReport:
    """Collective. Loads the ranks' `source` into their `state`, in memory. Either may be None."""
    given = dict(options)
    with open_call(state, given, loads=True) as call:
        return core.reshard(call, state, source, given)

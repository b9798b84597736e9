"""The public calls that read, inspect, convert, copy, check, compare, list and prune checkpoints.

These calls have no live state, and work without torch.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from typing_extensions import Unpack

from shardkeep._errors import in_engine
from shardkeep._extension import core
from shardkeep._options import (
    CollectiveOptions,
    ConvertOptions,
    Format,
    Path,
    ReadOptions,
    RetentionKeywords,
    documents,
)
from shardkeep._ranks import ALONE, Ranks, ranks_of
from shardkeep._reports import CheckpointInfo, SaveReport
from shardkeep._state.basic_call import BasicCall
from shardkeep._tool_reports import CopyReport, DiffReport, KeyInfo, VerifyReport


@contextmanager
def _open_call(options: dict[str, Any], ranks: Ranks | None = None) -> Iterator[BasicCall]:
    """Wraps a public call that has no state. Without `ranks`, the option `group` chooses them."""
    with in_engine():
        yield BasicCall(ranks or ranks_of(options.pop("group", None)), options)


@documents(ReadOptions)
def read(
    path: Path, keys: Iterable[str] | None = None, **options: Unpack[ReadOptions]
) -> dict[Any, Any]:
    """Returns what a checkpoint holds, as nested dicts with whole CPU tensors.

    This process makes the call alone, and needs no model. Where torch is not installed, the tensors
    are NumPy arrays.

    Args:
        path: Any checkpoint that `load` takes.
        keys (default None): Read only what lies under these dotted names, such as `["model.head"]`.
            None reads everything.

    Raises:
        NotFoundError: There is no finished checkpoint at `path`.
        CorruptError: A file of the checkpoint is damaged or missing.
        UnsupportedError: torch, or else NumPy, lacks the dtype of a tensor.
        Error: Another subclass, as in `load`.
    """
    given = dict(options, path=path, keys=keys)
    with _open_call(given, ranks_of(ALONE)) as call:
        return core.read(call, given)


@documents(CollectiveOptions)
def inspect(
    path: Path,
    keys: Iterable[str] | None = None,
    *,
    depth: int | None = None,
    stats: bool = False,
    **options: Unpack[CollectiveOptions],
) -> list[KeyInfo]:
    """Lists the keys of a checkpoint. This process makes the call alone, unless it gives a `group`.

    Args:
        path: Any checkpoint that `load` takes.
        keys (default None): List only the keys that match one of these patterns, or lie under a
            match, such as `["model.*.bias"]`. None lists every key.
        depth (default None): Sum up the keys that have more dotted parts than this, by those parts.
        stats (default False): Read the listed tensors, and give their statistics. Without it, no
            tensor is read.
        group (default ALONE): The ranks that share the reading for `stats`, all of which must make
            the call. None means all ranks of the job.

    Returns:
        A KeyInfo for each tensor, plain value and group.

    Raises:
        NotFoundError: There is no finished checkpoint at `path`, or a pattern matches no key.
        CorruptError: The checkpoint's index is damaged, or with `stats` a file.
    """
    given = {"group": ALONE, **options, "path": path, "keys": keys, "depth": depth, "stats": stats}
    with _open_call(given) as call:
        return core.inspect(call, given)


@documents(ConvertOptions)
def convert(
    src: Path,
    dst: Path,
    *,
    format: Format | None = None,
    overwrite: bool = False,
    **options: Unpack[ConvertOptions],
) -> SaveReport:
    """Rewrites a checkpoint in another format or for other ranks. Every rank must make the call.

    The ranks share the work, and one process is enough. Tensors are streamed, and no model is
    needed.

    Args:
        src: Any checkpoint that `load` takes.
        dst: The file or folder to write. Every rank must see both `src` and `dst`.
        format (default None): "native" for Shardkeep's own, or a format of `export`. None goes by
            the extension of `dst` as `export` does, and else means "native".
        overwrite (default False): Replace what is at `dst`, in one step.

    Returns:
        A SaveReport.

    Raises:
        NotFoundError: There is no finished checkpoint at `src`.
        ExistsError: `dst` is taken, and `overwrite` is off.
        Error: Another subclass, as in `load` and `export`.
    """
    given = dict(options, src=src, dst=dst, format=format, overwrite=overwrite)
    with _open_call(given) as call:
        return core.convert(call, given)


@documents(CollectiveOptions)
def copy(src: Path, dst: Path, **options: Unpack[CollectiveOptions]) -> CopyReport:
    """Copies a checkpoint or a run, and verifies the copy. Every rank must make the call.

    The ranks share the work, and one process is enough. A checkpoint appears at `dst` only when it
    is whole. After a failure, the same call goes on from the files that have arrived.

    Args:
        src: A checkpoint of any format, or a run folder, on a disk or in a bucket.
        dst: The path of the copy.

    Returns:
        A CopyReport. A damaged checkpoint raises nothing: it is left out, and listed in `damage`.

    Raises:
        NotFoundError: `src` is neither a checkpoint nor a run.
        ExistsError: `dst` holds another checkpoint, or other contents under one of the names.
        StorageError: A file cannot be read or written.
    """
    given = dict(options, src=src, dst=dst)
    with _open_call(given) as call:
        return core.copy(call, given)


@documents(CollectiveOptions)
def verify(
    path: Path, *, finite: bool = False, all: bool = False, **options: Unpack[CollectiveOptions]
) -> VerifyReport:
    """Reads every byte of a checkpoint and checks every checksum. Every rank must make the call.

    The ranks share the work, and one process is enough.

    Args:
        path: Any checkpoint that `load` takes.
        finite (default False): Also look for NaN and infinity in the tensors.
        all (default False): Check every finished checkpoint of the run folder `path`.

    Returns:
        A VerifyReport. Damage to data files is listed in its `damage`, and is not raised.

    Raises:
        NotFoundError: There is no finished checkpoint at `path`.
        CorruptError: The checkpoint's index is damaged.
        Error: Another subclass, as in `load`.
    """
    given = dict(options, path=path, finite=finite, all=all)
    with _open_call(given) as call:
        return core.verify(call, given)


@documents(CollectiveOptions)
def diff(
    first: Path, second: Path, *, stats: bool = False, **options: Unpack[CollectiveOptions]
) -> DiffReport:
    """Compares the keys, types, shapes and bits of two checkpoints. Every rank must make the call.

    The ranks share the work, and one process is enough.

    Args:
        first: Any checkpoint that `load` takes.
        second: The checkpoint to compare it with, which may have another format and sharding.
        stats (default False): Also measure how far the tensors are apart, even if their dtypes
            differ, and list tied keys once.

    Returns:
        A DiffReport, whose `differences` is empty if the two hold the same.

    Raises:
        NotFoundError: There is no finished checkpoint at one of the paths.
        Error: Another subclass, as in `load`.
    """
    given = dict(options, first=first, second=second, stats=stats)
    with _open_call(given) as call:
        return core.diff(call, given)


def list_checkpoints(root: Path, *, local: Path | None = None) -> list[CheckpointInfo]:
    """Lists the checkpoints of a run folder, oldest first. This process makes the call alone.

    Args:
        root: The run folder, of a Checkpointer or of another trainer.
        local (default None): The Checkpointer's option `local`. Also lists the checkpoints of the
            local tier that this node has a part of.

    Returns:
        A CheckpointInfo for each checkpoint, including damaged and unfinished ones.

    Raises:
        NotFoundError: The folder does not exist.
        StorageError: The folder cannot be listed.
    """
    given = {"root": root, "local": local}
    with _open_call(given, ranks_of(ALONE)) as call:
        return core.list_checkpoints(call, given)


@documents(RetentionKeywords)
def prune(
    root: Path,
    *,
    keep_last: int | None = None,
    keep_every: int | None = None,
    keep_best: int | None = None,
    metric: str = "",
    higher_is_better: bool = False,
    unfinished: bool = False,
    dry_run: bool = False,
    local: Path | None = None,
) -> list[CheckpointInfo]:
    """Removes the checkpoints of a run that no rule keeps. This process makes the call alone.

    With no rule, all checkpoints stay. The newest, the pinned and the damaged always stay, and so
    does a checkpoint that no newer one was trained on from or has rolled back.

    Args:
        root: The run folder of a Checkpointer.
        unfinished (default False): Also remove unfinished saves. A save that is still under way
            then fails.
        dry_run (default False): Remove nothing, and return what would be removed.
        local (default None): The Checkpointer's option `local`. Also removes from this node the
            checkpoints of the local tier that no resume would need.

    Returns:
        A CheckpointInfo for each checkpoint that was removed.

    Raises:
        ArgumentError: A rule is invalid, or no checkpoint has the `metric`.
        StorageError: The folder cannot be listed, or a file cannot be removed.
    """
    given = {
        "root": root,
        "keep_last": keep_last,
        "keep_every": keep_every,
        "keep_best": keep_best,
        "metric": metric,
        "higher_is_better": higher_is_better,
        "unfinished": unfinished,
        "dry_run": dry_run,
        "local": local,
    }
    with _open_call(given, ranks_of(ALONE)) as call:
        return core.prune(call, given)

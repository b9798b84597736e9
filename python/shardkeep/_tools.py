"""The public calls that check, compare, list and prune checkpoints, with no live state."""

from typing_extensions import Unpack

from shardkeep._dispatch import open_call
from shardkeep._extension import core
from shardkeep._options import CollectiveOptions, Path, RetentionKeywords, documents
from shardkeep._ranks import ALONE, ranks_of
from shardkeep._reports import CheckpointInfo, DiffReport, VerifyReport


@documents(CollectiveOptions)
def verify(path: Path, **options: Unpack[CollectiveOptions]) -> VerifyReport:
    """Reads every byte of a checkpoint and checks every checksum. Every rank must make the call.

    The ranks share the work, and one process is enough.

    Args:
        path: Any checkpoint that `load` takes.

    Returns:
        A VerifyReport. Damage to data files is listed in its `damage`, and is not raised.

    Raises:
        NotFoundError: There is no finished checkpoint at `path`.
        CorruptError: The checkpoint's index is damaged.
        Error: Another subclass, as in `load`.
    """
    given = dict(options, path=path)
    with open_call(None, given) as call:
        return core.verify(call, given)


@documents(CollectiveOptions)
def diff(first: Path, second: Path, **options: Unpack[CollectiveOptions]) -> DiffReport:
    """Compares the keys, types, shapes and bits of two checkpoints. Every rank must make the call.

    The ranks share the work, and one process is enough.

    Args:
        first: Any checkpoint that `load` takes.
        second: The checkpoint to compare it with, which may have another format and sharding.

    Returns:
        A DiffReport, whose `differences` is empty if the two hold the same.

    Raises:
        NotFoundError: There is no finished checkpoint at one of the paths.
        Error: Another subclass, as in `load`.
    """
    given = dict(options, first=first, second=second)
    with open_call(None, given) as call:
        return core.diff(call, given)


def list_checkpoints(root: Path) -> list[CheckpointInfo]:
    """Lists the checkpoints of a run folder, oldest first. This process makes the call alone.

    Args:
        root: The run folder, of a Checkpointer or of another trainer.

    Returns:
        A CheckpointInfo for each checkpoint, including damaged and unfinished ones.

    Raises:
        NotFoundError: The folder does not exist.
        StorageError: The folder cannot be listed.
    """
    given = {"root": root}
    with open_call(None, given, ranks_of(ALONE)) as call:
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
) -> list[CheckpointInfo]:
    """Removes the checkpoints of a run that no rule keeps. This process makes the call alone.

    With no rule, all checkpoints stay. The newest, the pinned and the damaged always stay, and so
    does a checkpoint that no newer one was trained on from or has rolled back.

    Args:
        root: The run folder of a Checkpointer.
        unfinished (default False): Also remove unfinished saves. A save that is still under way
            then fails.
        dry_run (default False): Remove nothing, and return what would be removed.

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
    }
    with open_call(None, given, ranks_of(ALONE)) as call:
        return core.prune(call, given)

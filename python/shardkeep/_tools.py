"""Checking, comparing, listing and pruning checkpoints, with no live state."""

from typing_extensions import Unpack

from shardkeep._dispatch import open_call
from shardkeep._extension import core
from shardkeep._options import CollectiveOptions, Path
from shardkeep._ranks import ALONE, ranks_of
from shardkeep._reports import CheckpointInfo, DiffReport, VerifyReport


def verify(path: Path, **options: Unpack[CollectiveOptions]) -> VerifyReport:
    """Collective. Reads every byte, and checks every checksum. A damaged index raises."""
    given = dict(options, path=path)
    with open_call(None, given) as call:
        return core.verify(call, given)


def diff(first: Path, second: Path, **options: Unpack[CollectiveOptions]) -> DiffReport:
    """Collective. Compares keys, types, shapes and bits, whatever the formats and layouts."""
    given = dict(options, first=first, second=second)
    with open_call(None, given) as call:
        return core.diff(call, given)


def list_checkpoints(root: Path) -> list[CheckpointInfo]:
    """Not collective. Those of a run folder, other trainers' too, oldest first."""
    given = {"root": root}
    with open_call(None, given, ranks_of(ALONE)) as call:
        return core.list_checkpoints(call, given)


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
    """Not collective. Removes the checkpoints of a run that no rule keeps, and returns them.

    With no rule, all stay. A `metric` that no checkpoint has is refused. `unfinished` also clears
    unfinished saves, which fails one that is under way.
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

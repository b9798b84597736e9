"""Translates the arguments that DCP's saves and loads share: the ranks, and the storage."""

import os
from typing import Any

from torch.distributed.checkpoint import filesystem

import shardkeep as sk
from shardkeep._introspection import type_name
from shardkeep._options import Path
from shardkeep._ranks import ranks_of
from shardkeep.compat._forwarding import DCP, FSSPEC
from shardkeep.compat._overrides import refusal

# The methods that a subclass of a reader or a writer may override. Shardkeep calls `reset`, and DCP
# itself never calls the other on an object that it is given.
STORAGE_METHODS = ("reset", "validate_checkpoint_id")


class DcpKeywords:
    """The keywords that every save and load has.

    Keys:
        process_group (default None): The ranks that make the call. None means all ranks of the job.
        no_dist (default False): Act as this process alone, whatever `process_group` says.
        allow_pickle (default False): Pickle values that Shardkeep cannot store otherwise, and
            unpickle them. DCP always does. Set this only for checkpoints that you trust.
    """


def group_of(process_group: Any, no_dist: bool) -> Any:
    return sk.ALONE if no_dist else process_group


def rank_in(group: Any) -> int:
    return int(ranks_of(group).communicator.rank)


def size_of(group: Any) -> int:
    return int(ranks_of(group).communicator.size)


def location(argument: str, storage: Any, checkpoint_id: Path | None = None) -> Any:
    """The path of a reader or a writer, after pointing it at `checkpoint_id` as DCP does."""
    if storage is None or isinstance(checkpoint_id, sk.Location):
        if not checkpoint_id:
            raise sk.ArgumentError(f"either `checkpoint_id` or `{argument}` must be given")
        return checkpoint_id
    if checkpoint_id:
        storage.reset(os.fsdecode(checkpoint_id))
    if not hasattr(storage, "fs"):
        return location(argument, None, storage.checkpoint_id)
    if type(storage.fs).__module__ == f"{DCP}.{FSSPEC}":
        return sk.Location(os.fspath(storage.path), storage.fs.fs)
    # A FileSystemReader or FileSystemWriter turns a URL into a local path.
    return checkpoint_id if "://" in str(checkpoint_id) else storage.path


def check_file_system(argument: str, storage: Any) -> None:
    """Refuses a reader or a writer that reaches its files through a class of its own."""
    if hasattr(storage, "fs") and type(storage.fs).__module__ not in (
        filesystem.__name__,
        f"{DCP}.{FSSPEC}",
    ):
        raise refusal(argument, f"Shardkeep would not use its `fs`, a {type_name(storage.fs)}")

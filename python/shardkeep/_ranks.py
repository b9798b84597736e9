"""Turns the option `group` into the engine's communicator. Every public call uses `ranks_of`.

The ranks come from torch.distributed, from MPI, or are this process alone.
"""

import enum
import functools
import os
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from shardkeep._errors import ArgumentError, UnsupportedError
from shardkeep._extension import HAS_TORCH, core
from shardkeep._introspection import is_instance

if HAS_TORCH:
    import torch.distributed as dist

    from shardkeep._gloo import GlooLink


class _Alone(enum.Enum):
    """The type of `ALONE`. With `group=ALONE`, this process makes a call by itself."""

    ALONE = "ALONE"


# Pass this as `group` to make a call on this process alone, whatever launched it.
ALONE = _Alone.ALONE


@dataclass(frozen=True)
class Ranks:
    """The processes that make a call together."""

    communicator: core.Communicator
    # Maps a global rank of torch.distributed to the rank in `communicator`. Empty if the
    # communicator does not come from torch.distributed.
    of_global: dict[int, int] = field(default_factory=dict)
    # The process that made this object. A forked child must not use its parent's.
    process: int = field(default_factory=os.getpid)


# Communicators are reused between calls: one for each process group, and one for each thread that
# acts alone.
_of_group: weakref.WeakKeyDictionary[Any, Ranks] = weakref.WeakKeyDictionary()
_of_thread = threading.local()
# True in a process that was forked from a rank, such as a data loader's worker. It inherits
# torch.distributed and MPI, but is not one of their ranks.
_forked_from_rank = False


def _torch_is_initialised() -> bool:
    return bool(HAS_TORCH and dist.is_available() and dist.is_initialized())


def _mpi_is_initialised() -> bool:
    return core.HAS_MPI and core.mpi_is_initialised()


def _note_fork() -> None:
    global _forked_from_rank
    _forked_from_rank = (_torch_is_initialised() and dist.get_world_size() > 1) or (
        core.launched_ranks() > 1 and _mpi_is_initialised()
    )


os.register_at_fork(after_in_child=_note_fork)


def _alone() -> Ranks:
    known: Ranks | None = getattr(_of_thread, "ranks", None)
    if known is None or known.process != os.getpid():
        known = _of_thread.ranks = Ranks(core.alone())
    return known


def _of_torch(group: Any) -> Ranks:
    """The ranks of a process group. They meet through its store, and never use its backend."""
    if group not in _of_group:
        store = dist.distributed_c10d._get_process_group_store(group)
        rank, size = group.rank(), group.size()
        connect = functools.partial(GlooLink, store, rank, size)
        members = dist.get_process_group_ranks(group)
        _of_group[group] = Ranks(
            core.torch_communicator(store, rank, size, connect),
            {member: i for i, member in enumerate(members)},
        )
    return _of_group[group]


def _of_mpi4py(comm: Any) -> Ranks:
    if not _mpi_is_initialised():
        raise UnsupportedError(
            "Shardkeep cannot use the MPI that mpi4py has loaded, or that MPI is not initialised. "
            "Call torch.distributed.init_process_group, and pass a process group instead"
        )
    return Ranks(core.mpi_communicator(comm.py2f()))


def _default() -> Ranks:
    """The ranks for `group=None`. Refuses to act alone if a launcher started several processes."""
    launched = core.launched_ranks()
    under_mpirun = "TORCHELASTIC_RUN_ID" not in os.environ and any(
        name in os.environ for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
    )
    if _torch_is_initialised():
        ranks = _of_torch(dist.group.WORLD)
    elif _mpi_is_initialised() or (core.HAS_MPI and under_mpirun and launched > 1):
        ranks = Ranks(core.mpi_world())
    else:
        ranks = _alone()
    if launched > 1 and ranks.communicator.size == 1:
        no_mpi = " Shardkeep was built without this MPI." if under_mpirun else ""
        raise ArgumentError(
            f"this process is one of {launched} that a launcher started, but it knows of no other."
            f"{no_mpi} Call torch.distributed.init_process_group for all of them first, or pass "
            "group=shardkeep.ALONE to act alone"
        )
    return ranks


def ranks_of(group: Any) -> Ranks:
    """The ranks that `group` stands for. Not collective, unless MPI must first be initialised."""
    if group is ALONE:
        return _alone()
    if _forked_from_rank:
        raise ArgumentError("a forked process is no rank of the job. Pass group=shardkeep.ALONE")
    if group is None:
        return _default()
    if _torch_is_initialised() and isinstance(group, dist.ProcessGroup):
        return _of_torch(group)
    if is_instance(group, "mpi4py.MPI", "Intracomm"):
        return _of_mpi4py(group)
    raise ArgumentError(
        "`group` must be a process group or an mpi4py communicator that this process is in, or "
        f"shardkeep.ALONE, not {group!r}"
    )

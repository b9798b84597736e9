"""One timed trial each of Shardkeep, DCP and the bare hardware. `speed.py` runs and compares them.

All write the same number of bytes durably, and read them with a cold page cache.
"""

import inspect
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep._doctor import bare_disk
from shardkeep._doctor.job import TIMEOUTS, Job, StepFailed
from shardkeep._doctor.known_state import by_rows
from shardkeep._doctor.scratch import is_url, remove

# A trial's seconds on the slowest rank, by case.
Times = dict[str, float]

_TENSORS, _COLUMNS = 16, 1024
# The state's size on a rank is a multiple of this many bytes: one row of each tensor.
SIZE_STEP = _TENSORS * _COLUMNS * 4


class Contenders:
    """Holds `size` bytes of DTensors on each rank. The trials are collective."""

    def __init__(self, job: Job, folder: str, device: Any, size: int) -> None:
        self._job, self._folder, self._device, self._size = job, folder, device, size
        self._path, self._trials = "", 0
        rows = size // SIZE_STEP
        torch.manual_seed(job.rank)
        self._noise = torch.empty(rows, _COLUMNS, dtype=torch.int32, device=device).random_()
        self._locals = [self._noise ^ i for i in range(_TENSORS)]
        shape = (rows * job.size, _COLUMNS)
        self._state = {f"{i}": by_rows(local, shape) for i, local in enumerate(self._locals)}
        self._copies: list[Any] = []

    def run(self, trial: Callable[[], Times]) -> Times:
        """Runs one of the trials below in a new folder, and removes that folder."""
        self._trials += 1
        self._path = f"{self._folder}/speed-{self._size}-{self._trials}"
        self._job.run(self._refill)
        times = trial()
        self._job.run(lambda: remove(self._path) if self._job.rank == 0 else None)
        return times

    def _refill(self) -> None:
        for i, local in enumerate(self._locals):
            torch.bitwise_xor(self._noise, i, out=local)

    def _wait_for_gpu(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _timed(self, action: Callable[[], object]) -> float:
        def measure() -> float:
            dist.barrier()
            start = time.perf_counter()
            action()
            self._wait_for_gpu()
            return time.perf_counter() - start

        self._job.run(self._wait_for_gpu)
        return float(max(self._job.share(self._job.run(measure))))

    def _cold(self, action: Callable[[], object]) -> float:
        evicts = self._job.local_rank == 0 and not is_url(self._path)
        self._job.run(lambda: bare_disk.evict(self._path) if evicts else None)
        return self._timed(action)

    def _checked_load(self, load: Callable[[], object]) -> float:
        def check() -> None:
            for i, local in enumerate(self._locals):
                if not torch.equal(local, self._noise ^ i):
                    raise StepFailed(f"tensor {i} differs from what was saved")

        self._job.run(lambda: [local.zero_() for local in self._locals])
        seconds = self._cold(load)
        self._job.run(check)
        return seconds

    def save(self) -> Times:
        return {"save": self._timed(partial(sk.save, self._state, self._path, **TIMEOUTS))}

    def save_and_load(self) -> Times:
        load = partial(sk.load, self._state, self._path, **TIMEOUTS)
        return self.save() | {"cold load": self._checked_load(load)}

    def stall(self) -> Times:
        handles: list[sk.SaveHandle] = []
        start = partial(sk.async_save, self._state, self._path, **TIMEOUTS)
        try:
            seconds = self._timed(lambda: handles.append(start()))
            self._job.run(handles[0].result)
        finally:  # After a signal, the save must end before its folder is removed.
            while handles and not handles[0].done():
                time.sleep(0.01)
        return {"stall": seconds}

    def bare_copy(self) -> Times:
        """Copies the state into reused host memory, which for a GPU is pinned."""

        def copy() -> None:
            if not self._copies:
                pinned = self._device.type == "cuda"
                like = partial(torch.empty, dtype=torch.int32, pin_memory=pinned)
                self._copies = [like(local.shape) for local in self._locals]
            for kept, local in zip(self._copies, self._locals, strict=True):
                kept.copy_(local, non_blocking=True)

        return {"stall": self._timed(copy)}

    def bare_disk(self, direct: bool, threads: int) -> Times:
        self._job.run(lambda: os.mkdir(self._path) if self._job.rank == 0 else None)
        file = f"{self._path}/{self._job.rank}"
        move = partial(bare_disk.transfer, file, self._size, direct=direct, threads=threads)
        written = self._timed(partial(move, write=True))
        return {"save": written, "cold load": self._cold(partial(move, write=False))}

    def dcp(self, threads: int) -> Times:
        """Loads only what one thread has saved, since DCP's reader has no threads to choose."""
        save, load = self._job.run(self._dcp_calls, threads)
        times = {"save": self._timed(save)}
        return times | {"cold load": self._checked_load(load)} if threads == 1 else times

    def _dcp_calls(self, threads: int) -> tuple[Callable[[], object], Callable[[], object]]:
        import torch.distributed.checkpoint as dcp

        writes, reads = dcp.FileSystemWriter, dcp.FileSystemReader
        if is_url(self._path):
            from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

            writes, reads = FsspecWriter, FsspecReader
        # An object is durable once it is uploaded, and cannot be synced.
        writer = writes(self._path, thread_count=threads, sync_files=not is_url(self._path))
        can_cache = "enable_plan_caching" in inspect.signature(dcp.DefaultSavePlanner).parameters
        planner = dcp.DefaultSavePlanner(**{"enable_plan_caching": True} if can_cache else {})
        return (
            partial(dcp.save, self._state, storage_writer=writer, planner=planner),
            partial(dcp.load, self._state, storage_reader=reads(self._path)),
        )

"""Keeps the doctor's ranks in step. Every check does its work through a `Job`.

The ranks talk through a store of torch.distributed, so they can still agree when Shardkeep fails.
"""

import contextlib
import json
import os
import signal
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

import shardkeep as sk
from shardkeep._doctor.launch import Launch
from shardkeep._doctor.report import by_ranks

T = TypeVar("T")

# The options of every collective call. The ranks enter each call together, so short waits suffice.
TIMEOUTS: dict[str, Any] = {"absent_timeout": 20, "silent_timeout": 15, "stalled_timeout": 120}
_PATIENCE = timedelta(minutes=2)
# The wait after a signal, and at the end. torchrun kills a rank 30 seconds after its SIGTERM.
_SHORT_PATIENCE = timedelta(seconds=10)


class StepFailed(Exception):
    """A step has failed on some rank. All ranks raise this error, and can go on together."""


class Stopped(Exception):
    """The examination cannot go on, because of a signal or a lost rank."""


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())
    text = text if len(text) < 600 else f"{text[:300]} ... {text[-300:]}"
    return text if isinstance(error, StepFailed | Stopped) else f"{type(error).__name__}: {text}"


def _store_over_mpi(launch: Launch) -> Any:
    """Starts a store on rank 0, whose address reaches the other ranks by Shardkeep's MPI calls."""
    patience = _PATIENCE.total_seconds()
    hosts = sk.gather({"host": sk.PerRank(socket.gethostname())}, absent_timeout=patience)
    address: dict[str, Any] = {"host": "", "port": 0}
    serving: dict[str, Any] = {}
    if hosts is not None:
        one_host = len(set(hosts["host"].all.values())) == 1
        listener = socket.create_server(("127.0.0.1" if one_host else "", 0), backlog=launch.size)
        host = "127.0.0.1" if one_host else os.environ.get("MASTER_ADDR", socket.gethostname())
        address = {"host": host, "port": listener.getsockname()[1]}
        serving = {"is_master": True, "master_listen_fd": listener.detach()}
    sk.scatter(address, dict(address), **TIMEOUTS)
    where = address["host"], address["port"]
    try:
        return dist.TCPStore(*where, timeout=_PATIENCE, **serving)
    except NotImplementedError:  # In torch 2.5, only the older server takes an open socket.
        return dist.TCPStore(*where, timeout=_PATIENCE, use_libuv=False, **serving)


class Job:
    """All methods but `abandon` are collective."""

    def __init__(self, launch: Launch) -> None:
        self.rank, self.size = launch.rank, launch.size
        if launch.size == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            store = dist.HashStore()
        elif launch.launcher == "mpirun":
            store = _store_over_mpi(launch)
        else:
            store, _, _ = next(dist.rendezvous("env://", self.rank, self.size, timeout=_PATIENCE))
        # torchrun keeps its store when it restarts the ranks.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"doctor/{attempt}", store)
        self._patience, self._round, self._signal = _PATIENCE, 0, ""
        hosts = self.share(socket.gethostname())
        self.hosts, self.ranks_on_host = len(set(hosts)), hosts.count(hosts[self.rank])
        self.local_rank = hosts[: self.rank].count(hosts[self.rank])
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _frame: object) -> None:
        """The first signal stops all ranks after their current step. A second one kills."""
        self._signal = f"interrupted by {signal.Signals(number).name}"
        self._patience = _SHORT_PATIENCE
        signal.signal(number, signal.SIG_DFL)

    def start_process_group(self) -> None:
        """Starts torch.distributed, which Shardkeep then prefers to MPI."""
        group = {"rank": self.rank, "world_size": self.size, "timeout": _PATIENCE}
        self.run(lambda: dist.init_process_group("gloo", store=self._store, **group))

    def _wait_for(self, keys: list[str]) -> None:
        start = time.monotonic()
        while not self._store.check(keys):
            if self._store.check(["abandoned"]):
                raise Stopped(self._store.get("abandoned").decode())
            if (waited := time.monotonic() - start) > self._patience.total_seconds():
                raise Stopped(self._signal or f"a rank has not answered for {waited:.0f} s")
            time.sleep(min(0.001 + waited / 10, 0.05))

    def share(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, which must be fit for JSON."""
        self._round += 1
        self._store.set(f"{self._round}/{self.rank}", json.dumps([self._signal, value]))
        if self.rank == 0:
            keys = [f"{self._round}/{rank}" for rank in range(self.size)]
            self._wait_for(keys)
            self._store.set(f"{self._round}", b"[%b]" % b",".join(self._store.multi_get(keys)))
        self._wait_for([f"{self._round}"])
        signals, values = zip(*json.loads(self._store.get(f"{self._round}")), strict=True)
        if any(signals):
            raise Stopped(max(signals))
        return list(values)

    def run(self, step: Callable[..., T], *arguments: Any) -> T:
        """Returns this rank's result of `step`, or raises on all ranks if `step` did on any."""
        problem, lost = "", False
        try:
            result = step(*arguments)
        except BaseException as error:  # DCP's CheckpointException is no Exception.
            problem, lost = describe(error), isinstance(error, sk.TimeoutError)
        problems, losses = zip(*self.share([problem, lost]), strict=True)
        if any(problems):
            raise (Stopped if any(losses) else StepFailed)(by_ranks(list(problems)))
        return result

    def abandon(self, reason: str) -> None:
        """Makes the other ranks stop waiting for this one, if the store can still be reached."""
        with contextlib.suppress(RuntimeError):
            self._store.set("abandoned", f"rank {self.rank}: {reason}")

    def leave(self) -> None:
        """Waits until all ranks have printed, since a launcher kills the rest when one fails."""
        deadline = time.monotonic() + _SHORT_PATIENCE.total_seconds()
        with contextlib.suppress(RuntimeError):
            # Rank 0 may be serving the store, so it also waits until the others are done with that.
            for key, waits in ("printed", True), ("left", self.rank == 0):
                self._store.add(key, 1)
                while waits and self._store.add(key, 0) < self.size and time.monotonic() < deadline:
                    time.sleep(0.02)
        if dist.is_initialized():
            dist.destroy_process_group()

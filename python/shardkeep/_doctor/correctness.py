"""Sends a known state through each kind of call, and checks every bit. `examine` calls it."""

import secrets
from collections.abc import Callable
from typing import Any

import shardkeep as sk
from shardkeep._doctor.job import TIMEOUTS, Job, StepFailed
from shardkeep._doctor.known_state import KnownState, Layout
from shardkeep._doctor.report import Report
from shardkeep._doctor.scratch import remove

STORAGE_ADVICE = (
    "If space or memory ran out, free some. Otherwise do not trust checkpoints at this path yet: "
    "have the storage repaired if the doctor passes on another disk, or else report this as a bug."
)
_TRANSFER_ADVICE = (
    "Check the network between the ranks, GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. With GPUs, "
    "NCCL_DEBUG=WARN says more, and use_nccl=False avoids NCCL. Or report this output as a bug."
)


class _Calls:
    """Each check is collective, and has a seed of its own, so that stale data cannot pass."""

    def __init__(self, job: Job, folder: str, device: Any) -> None:
        self._job, self._device = job, device
        self._seed = job.share(secrets.token_hex(4))[0]
        self._path = f"{folder}/{self._seed}"

    def _full(self, layout: Layout) -> KnownState:
        return self._job.run(KnownState, self._job, self._seed, layout, self._device)

    def _empty(self, layout: Layout) -> KnownState:
        return self._job.run(self._full(layout).erase)

    def _call(self, call: Any, *arguments: Any, **options: Any) -> Any:
        return self._job.run(lambda: call(*arguments, **options, **TIMEOUTS))

    def _load(self, layout: Layout, mode: str) -> None:
        target = self._empty(layout)
        self._call(sk.load, target.state, self._path, mode=mode)
        self._job.run(target.check)

    def check(self, calls: "Callable[[_Calls], None]") -> None:
        calls(self)
        self._job.run(lambda: remove(self._path) if self._job.rank == 0 else None)

    def save(self) -> None:
        self._call(sk.save, self._full("rows").state, self._path)
        self._load("rows", "direct")

    def background_save(self) -> None:
        def save_and_erase(source: KnownState) -> None:
            handle = sk.async_save(source.state, self._path, **TIMEOUTS)
            source.erase()
            handle.result()

        self._job.run(save_and_erase, self._full("rows"))
        self._load("rows", "direct")

    def load_by_columns(self) -> None:
        self._call(sk.save, self._full("rows").state, self._path)
        for mode in "direct", "exchange":
            self._load("columns", mode)

    def reshard(self) -> None:
        target = self._empty("columns")
        self._call(sk.reshard, target.state, self._full("rows").state)
        self._job.run(target.check)

    def gather(self) -> None:
        wanted, whole = self._full("whole"), self._call(sk.gather, self._full("rows").state)
        self._job.run(lambda: wanted.check(whole or {}) if self._job.rank == 0 else None)

    def scatter(self) -> None:
        target, whole = self._empty("rows"), self._full("whole").state
        self._call(sk.scatter, target.state, whole if self._job.rank == 0 else None)
        self._job.run(target.check)


_CHECKS = [
    ("save", _Calls.save, STORAGE_ADVICE),
    ("background save", _Calls.background_save, STORAGE_ADVICE),
    ("load by columns", _Calls.load_by_columns, STORAGE_ADVICE),
    ("reshard", _Calls.reshard, _TRANSFER_ADVICE),
    ("gather", _Calls.gather, _TRANSFER_ADVICE),
    ("scatter", _Calls.scatter, _TRANSFER_ADVICE),
]


def check_calls(job: Job, report: Report, folder: str, device: Any, label: str) -> None:
    for name, calls, advice in _CHECKS:
        try:
            _Calls(job, folder, device).check(calls)
            report.add(f"{name}, {label}", "ok", "every bit is right")
        except StepFailed as error:
            report.add(f"{name}, {label}", "failed", str(error), advice)

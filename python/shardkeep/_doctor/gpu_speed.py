"""Times background saves against a GPU's bare copies, and judges them by Shardkeep's targets.

`check_speeds` calls `check_gpu_speeds` if the ranks have GPUs.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import shardkeep as sk
from shardkeep._doctor.job import TIMEOUTS, Job, StepFailed
from shardkeep._doctor.known_state import by_rows
from shardkeep._doctor.report import Report
from shardkeep._doctor.scratch import is_url, remove

_COLUMNS, _SMALL_ROWS, _MOST_SMALL_TENSORS, _LARGE_TENSORS = 64, 32, 12288, 16
# The first trial of each contender pays for its plan and its buffers.
_TRIALS = 4
_LINK_ADVICE = "Bind each rank to the cores next to its GPU, and give it more of them."


class _Probe:
    """Holds `count` DTensors with `size` bytes on each rank. The trials are collective."""

    def __init__(self, job: Job, folder: str, device: Any, size: int, count: int) -> None:
        self._stager: Any = None
        self._job, self._device, self._path = job, device, f"{folder}/gpu-{count}"
        rows = max(size // (4 * _COLUMNS * count), 1)
        self._whole = torch.empty(count, rows, _COLUMNS, dtype=torch.int32, device=device).random_()
        shape = (rows * job.size, _COLUMNS)
        self._state = {f"{i}": by_rows(part.clone(), shape) for i, part in enumerate(self._whole)}

    def measure(self, trial: Callable[[], float]) -> float:
        """The median result of a trial after its first run, taking the slowest rank's each time."""
        results = []
        for _ in range(_TRIALS):
            results.append(max(self._job.share(self._job.run(trial))))
            self._job.run(lambda: remove(self._path) if self._job.rank == 0 else None)
        return float(statistics.median(results[1:]))

    def _timed(self, action: Callable[[], object]) -> tuple[float, Any]:
        """The seconds for which `action` holds up the trainer's stream, and its result."""
        on_gpu = self._device.type == "cuda"
        wait = torch.cuda.current_stream().synchronize if on_gpu else lambda: None
        wait()
        start = time.perf_counter()
        result = action()
        wait()
        return time.perf_counter() - start, result

    def bare_copy(self, to_host: bool) -> float:
        """One copy of as many bytes, into pinned memory or within the GPU."""
        pinned = to_host and self._device.type == "cuda"
        where = "cpu" if to_host else self._device
        target = torch.empty(self._whole.shape, dtype=torch.int32, device=where, pin_memory=pinned)
        return self._timed(partial(target.copy_, self._whole, non_blocking=True))[0]

    def _start(self, in_device: bool) -> sk.SaveHandle:
        room = 2 * self._whole.nbytes if in_device else None
        return sk.async_save(self._state, self._path, device_memory=room, **TIMEOUTS)

    def staging(self) -> float:
        return self._start(False).result().timing.phases["stage"]

    def stall(self, in_device: bool) -> float:
        seconds, handle = self._timed(partial(self._start, in_device))
        handle.result()
        return seconds

    def dcp_stall(self) -> float:
        """The stall of DCP's background save, with a stager that keeps its pinned memory."""
        import torch.distributed.checkpoint as dcp

        if self._stager is None:
            from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

            on_gpu = self._device.type == "cuda"
            self._stager = DefaultStager(StagingOptions(on_gpu, False, False, on_gpu))
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        start = partial(dcp.async_save, self._state, planner=planner, async_stager=self._stager)
        seconds, saving = self._timed(partial(start, checkpoint_id=self._path))
        getattr(saving, "upload_completion", saving).result()
        return seconds

    def slowdown(self) -> float:
        """How much longer a step of matrix products takes while a snapshot drains, as a share."""
        width = 4096 if self._device.type == "cuda" else 64
        factor = torch.randn(width, width, device=self._device, dtype=torch.bfloat16)

        def step() -> float:
            return self._timed(lambda: [torch.mm(factor, factor).sum() for _ in range(32)])[0]

        step()
        _, handle = self._timed(partial(self._start, True))
        during = [step()]
        while not handle.done():
            during.append(step())
        handle.result()
        return statistics.mean(during) / statistics.mean([step() for _ in during]) - 1


def _judge(report: Report, name: str, meets_target: bool, detail: str) -> None:
    report.add(
        name, "ok" if meets_target else "advice", detail, "" if meets_target else _LINK_ADVICE
    )


def _check_staging(report: Report, probe: _Probe, tensors: str, target: float) -> None:
    share = probe.measure(partial(probe.bare_copy, True)) / probe.measure(probe.staging)
    detail = f"{share:.0%} of a bare pinned copy's speed; the target is {target:.0%}"
    _judge(report, f"staging, {tensors} tensors", share >= target, detail)


def _check_dcp(report: Report, probe: _Probe, folder: str) -> None:
    name = "stall beside DCP"
    if is_url(folder):
        report.add(name, "skipped", "DCP's background save is timed only on a file system")
        return
    own = probe.measure(partial(probe.stall, False))
    try:
        ratio = probe.measure(probe.dcp_stall) / own
    except StepFailed as error:
        report.add(name, "skipped", str(error))
        return
    _judge(report, name, ratio >= 1, f"DCP's pinned stager takes {ratio:.1f} times as long")


def check_gpu_speeds(job: Job, report: Report, folder: str, device: Any, size: int) -> None:
    report.progress("timing background saves from the GPU")
    small_bytes = 4 * _COLUMNS * _SMALL_ROWS
    count = min(max(size // small_bytes, _LARGE_TENSORS + 1), _MOST_SMALL_TENSORS)
    probe = job.run(_Probe, job, folder, device, count * small_bytes, count)
    _check_staging(report, probe, "small", 0.7)

    probe = job.run(_Probe, job, folder, device, size, _LARGE_TENSORS)
    _check_staging(report, probe, "large", 0.9)
    _check_dcp(report, probe, folder)
    copies = probe.measure(partial(probe.stall, True)) / probe.measure(
        partial(probe.bare_copy, False)
    )
    detail = f"{copies:.1f} bare copies within the GPU; the target is 1.5"
    _judge(report, "snapshot on the GPU", copies <= 1.5, detail)
    slowdown = probe.measure(probe.slowdown)
    detail = f"a step takes {slowdown:+.1%} longer; the target is under 3%"
    _judge(report, "training during a save", slowdown < 0.03, detail)
    job.run(sk.finish_saves)

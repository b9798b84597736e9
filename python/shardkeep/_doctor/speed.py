"""Chooses a size, lets the contenders take turns, and judges their times. `examine` calls it."""

import contextlib
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardkeep._doctor.contenders import SIZE_STEP, Contenders, Times
from shardkeep._doctor.gpu_speed import check_gpu_speeds
from shardkeep._doctor.job import Job, StepFailed
from shardkeep._doctor.report import Report, in_units
from shardkeep._doctor.scratch import is_url

_FIRST_SIZE, _LARGEST_SIZE = 16 << 20, 2 << 30
_SECONDS_FOR_A_SAVE, _SECONDS_FOR_ALL_ROUNDS = 0.5, 35
# A loss of fewer seconds than these is within the fixed cost of a call, and gets no advice.
_NOISE_SECONDS = 0.05
_MORE_THREADS = "Try more requests at once, such as threads=32 with memory=1 << 30, or more cores."
_ADVICE = {
    "save": _MORE_THREADS,
    "cold load": _MORE_THREADS,
    "stall": "Pass deferred=True to background saves, or give each rank more cores.",
}

# A contender's name and settings.
_Entrant = tuple[str, str]


def _free_memory() -> int:
    """The bytes that this host has available, or that the container's limit leaves."""
    free = int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) << 10
    for controller, own in re.findall(r":(memory|):/(.*)", Path("/proc/self/cgroup").read_text()):
        for group in Path(own), *Path(own).parents:
            name = "memory.limit_in_bytes" if controller else "memory.max"
            with contextlib.suppress(OSError, ValueError):  # No file, or no limit.
                free = min(free, int(Path("/sys/fs/cgroup", controller, group, name).read_text()))
    return free


def _room(job: Job, folder: str, device: Any) -> int:
    """The largest size for a rank. Memory also holds copies, and perhaps the files themselves."""
    limits = [_free_memory() // (8 * job.ranks_on_host)]
    if not is_url(folder):
        limits.append(shutil.disk_usage(folder).free // (4 * job.size))
    if device.type == "cuda":
        sharing = -(-job.ranks_on_host // torch.cuda.device_count())
        limits.append(torch.cuda.mem_get_info(device)[0] // (5 * sharing))
    return min(limits)


def _whole_steps(size: float) -> int:
    return max(int(size) // SIZE_STEP, 1) * SIZE_STEP


def _size_by_time(job: Job, folder: str, device: Any, limit: int) -> int:
    """Saves ever larger states, until one takes long enough to measure."""
    size = _whole_steps(min(_FIRST_SIZE, limit))
    while size < _whole_steps(limit):
        pilot = job.run(Contenders, job, folder, device, size)
        growth = _SECONDS_FOR_A_SAVE / min(pilot.run(pilot.save)["save"] for _ in range(2))
        size = _whole_steps(min(size * max(min(growth, 8), 1), limit))
        if growth < 4:
            break
    return size


def _trials(field: Contenders, folder: str, device: Any) -> dict[_Entrant, Callable[[], Times]]:
    trials: dict[_Entrant, Callable[[], Times]] = {("Shardkeep", ""): field.save_and_load}
    for direct, threads in () if is_url(folder) else ((True, 8), (True, 2), (False, 4)):
        settings = f"{'direct' if direct else 'buffered'}, threads={threads}"
        trials["bare disk", settings] = partial(field.bare_disk, direct, threads)
    for threads in 1, 2, 4, 8:
        trials["DCP", f"threads={threads}"] = partial(field.dcp, threads)
    trials["Shardkeep", "background"] = field.stall
    trials["bare PCIe copy" if device.type == "cuda" else "bare copy", ""] = field.bare_copy
    return trials


def check_speeds(job: Job, report: Report, folder: str, device: Any, wanted: int | None) -> None:
    room = min(job.share(job.run(_room, job, folder, device)))
    if wanted is None:
        report.progress("choosing a size")
        size = _size_by_time(job, folder, device, min(room, _LARGEST_SIZE))
    else:
        size = _whole_steps(min(wanted, room))
    field = job.run(Contenders, job, folder, device, size)
    trials = _trials(field, folder, device)
    # By case and contender, the least seconds and the settings that gave them.
    best: dict[str, dict[str, tuple[float, str]]] = {case: {} for case in _ADVICE}
    errors: dict[str, str] = {}
    start = time.monotonic()
    # The first round pays for plans and fresh buffers, so a second one always follows.
    for rounds in 1, 2, 3:
        report.progress(f"timing {in_units(size)} on each rank, round {rounds}")
        for name, settings in list(trials)[:: 1 if rounds % 2 else -1]:
            try:
                for case, seconds in field.run(trials[name, settings]).items():
                    this = seconds, settings
                    best[case][name] = min(best[case].get(name, this), this)
            except StepFailed as error:
                if name == "Shardkeep":
                    raise
                errors[name] = str(error)
                del trials[name, settings]
        if rounds == 2 and job.share(time.monotonic() - start)[0] * 1.5 > _SECONDS_FOR_ALL_ROUNDS:
            break

    capped = ", as memory or free space allows no more" if (wanted or 0) > room else ""
    detail = f"{in_units(size)} on each rank's {device.type}{capped}; best of {rounds} rounds"
    report.add("speeds", "ok", detail)
    if is_url(folder):
        errors["bare disk"] = "a URL has no disk to measure"
    remaining = {name for name, _ in trials}
    for name, why in errors.items():
        if name not in remaining:
            report.add(f"speed of {name}", "skipped", why)
    for case, results in best.items():
        _judge(report, case, results, size * job.size)
    if device.type == "cuda":
        # The contenders' tensors make room for those of the next checks.
        del field, trials
        check_gpu_speeds(job, report, folder, device, size)


def _judge(report: Report, case: str, results: dict[str, tuple[float, str]], size: int) -> None:
    own, _ = results["Shardkeep"]
    for name, (seconds, settings) in results.items():
        row = {"case": case, "by": name, "settings": settings, "bytes": size, "seconds": seconds}
        report.speeds.append(row | {"ratio": seconds / own})
        if own > seconds * (1 if name == "DCP" else 2) + _NOISE_SECONDS:
            detail = f"Shardkeep takes {own / seconds:.1f} times as long as {name}"
            report.add(f"speed of a {case}", "advice", detail, _ADVICE[case])

"""What a save and its pruning cost, in runs that hold more and more checkpoints."""

import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.trials import Times, Trials, interleave

SIZES = (50, 500, 5000)
KEEP_EVERY = 1_000_000
SAVES_IN_A_TRIAL = 20


def job_in_run(root: Path, size: int) -> tuple[Callable[[], Times], float]:
    """Fills a run, and resumes it. Returns a trial, and the seconds up to the job's first save."""
    import torch

    import shardkeep as sk

    state = {"w": torch.ones(256, 256)}
    with sk.Checkpointer(root, background=False) as earlier:
        for number in range(1, size + 1):
            earlier.save(state, number * KEEP_EVERY)

    start = time.perf_counter()
    run = sk.Checkpointer(root, keep_last=2, keep_every=KEEP_EVERY)
    steps = itertools.count(run.resume(state).step + 1)

    def save() -> None:
        run.save(state, next(steps))
        run.wait()

    save()
    starting = time.perf_counter() - start

    def trial() -> Times:
        begin = time.perf_counter()
        for _ in range(SAVES_IN_A_TRIAL):
            save()
        return {"save": (time.perf_counter() - begin) / SAVES_IN_A_TRIAL}

    return trial, starting


def measure(repeats: int, folder: Path) -> dict[str, Any]:
    jobs = {str(size): job_in_run(folder / str(size), size) for size in SIZES}
    trials: Trials = {size: trial for size, (trial, _) in jobs.items()}
    saves = interleave(trials, repeats)["save"]
    return {size: saves[size] | {"start_s": starting} for size, (_, starting) in jobs.items()}


def describe(result: dict[str, Any]) -> list[str]:
    least = result[str(SIZES[0])]["median_s"]
    return [
        f"{size:>5} checkpoints: a save {1000 * of['median_s']:.2f} ms "
        f"(x{of['median_s'] / least:.2f}), a resume and a first save {1000 * of['start_s']:.0f} ms"
        for size, of in result.items()
    ]

"""The stall of a new job's first background save, with and without a resume, beside later ones."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import remove
from benchmarks.stall import slowest
from benchmarks.team import Setup, python_team
from benchmarks.trials import Times, describe_spreads, interleave
from benchmarks.workloads import Shapes

# For each case: whether the job resumes, and the seconds that it trains before its first save.
CASES = {
    "no resume": (False, 0),
    "straight after a resume": (True, 0),
    "after a resume and 10 s of training": (True, 10),
}


def job_trial(shapes: Shapes, setup: Setup, folder: Path, resumes: bool, seconds: int) -> Times:
    """Starts a job on the run in `folder`, and times its first three saves."""
    with python_team(setup, shapes, "rows") as team:
        team.ask("open", folder if resumes else folder / "new")
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            team.ask("compute")
        stalls = []
        for _ in range(3):
            stalls.append(slowest(team, "step"))
            slowest(team, "finish")
        team.ask("close")
    if not resumes:
        remove(folder / "new")
    return {"first": stalls[0], "later": min(stalls[1:])}


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    job_trial(shapes, setup, folder, True, 0)
    trials = {name: partial(job_trial, shapes, setup, folder, *how) for name, how in CASES.items()}
    phases = interleave(dict(trials), repeats)
    remove(folder)
    first, later = phases["first"], phases["later"]
    return phases | {"ratios": {n: first[n]["median_s"] / later[n]["median_s"] for n in CASES}}


def describe(result: dict[str, Any]) -> list[str]:
    return [
        *(f"{name}: {ratio:.1f} times a later stall" for name, ratio in result["ratios"].items()),
        "the first stall:",
        *describe_spreads(result["first"]),
        "the shorter of the next two:",
        *describe_spreads(result["later"]),
    ]

"""A background save of CUDA tensors from Python, beside bare copies and DCP's pinned stager."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import remove
from benchmarks.stall import slowest, stall_trial
from benchmarks.team import Setup, Team, dcp_team, python_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes

SETTINGS = ("staged", "deferred", "snapshot")


def save_trial(team: Team, folder: Path, setting: str) -> Times:
    """Times the call, and the part of the save that copies the tensors."""
    times = {"stall": slowest(team, "start", folder, setting)}
    slowest(team, "finish")
    remove(folder)
    return times | {"copy": slowest(team, "copied")}


def bare_trial(team: Team, where: str) -> Times:
    return {"copy": max(map(float, team.ask("bare_copy", where)))}


def training_trial(team: Team, folder: Path, setting: str) -> Times:
    """Times a step of matrix products while a save drains, and as many steps after it."""
    slowest(team, "start", folder, setting)
    during, after = zip(*(map(float, one.split()) for one in team.ask("train")), strict=True)
    remove(folder)
    return {"during": max(during), "after": max(after)}


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    with python_team(setup, shapes, "live") as ours, dcp_team(setup, shapes, "live") as theirs:
        trials: Trials = {name: partial(save_trial, ours, folder, name) for name in SETTINGS}
        trials["dcp, pinned stager"] = partial(stall_trial, theirs, folder, "reused")
        trials |= {f"bare, to {to}": partial(bare_trial, ours, to) for to in ("host", "device")}
        first = interleave(trials, 1)["stall"]
        phases = interleave(trials, repeats)
        steps = interleave({s: partial(training_trial, ours, folder, s) for s in SETTINGS}, repeats)
    return phases | steps | {"first": first}


def describe(result: dict[str, Any]) -> list[str]:
    def ratio(phase: str, name: str, other_phase: str, other: str) -> float:
        return float(result[phase][name]["median_s"] / result[other_phase][other]["median_s"])

    share = ratio("copy", "bare, to host", "copy", "staged")
    longer = ratio("stall", "dcp, pinned stager", "stall", "staged")
    copies = ratio("stall", "snapshot", "copy", "bare, to device")
    return [
        f"a snapshot on the GPU takes {copies:.2f} bare copies within the GPU",
        f"staging runs at {share:.0%} of a bare pinned copy:",
        *describe_spreads(result["copy"], digits=4),
        f"DCP's stall is {longer:.1f} times that of a staged save:",
        *describe_spreads(result["stall"], digits=4),
        "the stall of the first save:",
        *describe_spreads(result["first"], digits=4),
        *(
            f"{name}: a step takes {ratio('during', name, 'after', name) - 1:+.1%} during the save"
            for name in SETTINGS
        ),
    ]

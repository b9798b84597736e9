"""How long a save in the background holds a trainer up, beside a plain copy and PyTorch's DCP."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import remove
from benchmarks.team import Setup, Team, dcp_team, shardkeep_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes

DCP_STAGERS = ("default", "reused", "shared")


def slowest(team: Team, *words: object) -> float:
    """Runs a `stall` command, which each rank measures itself, and returns the largest answer."""
    return max(map(float, team.ask("stall", *words)))


def stall_trial(team: Team, folder: Path, setting: str) -> Times:
    times = {"stall": slowest(team, "start", folder, setting)}
    slowest(team, "finish")
    remove(folder)
    return times


def training_trial(team: Team, folder: Path, setting: str | None) -> Times:
    if setting is None:
        return {"step": slowest(team, "train")}
    slowest(team, "start", folder, setting)
    times = {"step": slowest(team, "train")}
    slowest(team, "finish")
    remove(folder)
    return times


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    has_optimizer = any(name.startswith("exp_avg.") for name in shapes)
    settings = ("staged", "deferred") if has_optimizer else ("staged",)
    with shardkeep_team(setup, shapes) as ours, dcp_team(setup, shapes) as theirs:
        trials: Trials = {"plain copy": lambda: {"stall": slowest(ours, "copy")}}
        for setting in settings:
            trials[f"shardkeep, {setting}"] = partial(stall_trial, ours, folder, setting)
        for stager in DCP_STAGERS:
            trials[f"dcp, {stager} stager"] = partial(stall_trial, theirs, folder, stager)
        first = {name: trial()["stall"] for name, trial in trials.items()}
        stalls = interleave(trials, repeats)["stall"]
        steps = interleave(
            {
                setting or "no save": partial(training_trial, ours, folder, setting)
                for setting in (None, *settings)
            },
            repeats,
        )["step"]
        idle = slowest(ours, "idle", folder)
        remove(folder)

    staged = stalls["shardkeep, staged"]["median_s"]
    best_dcp = min(stalls[f"dcp, {stager} stager"]["median_s"] for stager in DCP_STAGERS)
    return {
        "times_copy": staged / stalls["plain copy"]["median_s"],
        "dcp_over_ours": best_dcp / staged,
        "first_s": {"shardkeep": first["shardkeep, staged"], "dcp": first["dcp, default stager"]},
        "stalls": stalls,
        "steps": steps,
        "idle_share_of_core": idle,
    }


def describe(result: dict[str, Any]) -> list[str]:
    return [
        f"stall: {result['times_copy']:.2f} times a plain copy;"
        f" DCP's is {result['dcp_over_ours']:.1f} times as long",
        *describe_spreads(result["stalls"], digits=4),
        "first save: {shardkeep:.3f} s, and DCP's {dcp:.3f} s".format(**result["first_s"]),
        "a training step, while a save runs:",
        *describe_spreads(result["steps"], digits=4),
        f"a waiting save uses {result['idle_share_of_core']:.2%} of a core",
    ]

"""Shardkeep's Python package beside PyTorch's DCP, on prebuilt tensors and on live objects."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import best_dcp_threads, best_of, checkpoint_trial, save_trial
from benchmarks.stall import DCP_STAGERS, stall_trial
from benchmarks.team import Setup, dcp_team, python_team
from benchmarks.trials import Spreads, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes

LAYOUTS = {"rows": "a dictionary of tensors", "live": "a module and its optimizer"}


def summarise(spreads: Spreads) -> dict[str, Any]:
    best = best_of(spreads, "dcp")
    return {"times_dcp": best / spreads["shardkeep"]["median_s"], "contenders": spreads}


def measure_layout(
    shapes: Shapes, setup: Setup, repeats: int, folder: Path, layout: str
) -> dict[str, Any]:
    with python_team(setup, shapes, layout) as ours, dcp_team(setup, shapes, layout) as theirs:
        threads = best_dcp_threads(theirs, folder)
        save_trial(ours, folder, "")
        blocking: Trials = {
            "shardkeep": partial(checkpoint_trial, ours, folder, ""),
            f"dcp, {threads} threads": partial(checkpoint_trial, theirs, folder, threads),
        }
        phases = interleave(blocking, repeats)

        stalls: Trials = {"shardkeep": partial(stall_trial, ours, folder, "staged")}
        if layout == "live":
            stalls["shardkeep, deferred"] = partial(stall_trial, ours, folder, "deferred")
        for stager in DCP_STAGERS:
            stalls[f"dcp, {stager} stager"] = partial(stall_trial, theirs, folder, stager)
        # The first save of each contender allocates its buffers, and is not counted.
        interleave(stalls, 1)
        phases |= interleave(stalls, repeats)
    return {phase: summarise(spreads) for phase, spreads in phases.items()}


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    return {layout: measure_layout(shapes, setup, repeats, folder, layout) for layout in LAYOUTS}


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for layout, phases in result.items():
        for phase, figures in phases.items():
            name = phase.replace("_", " ")
            lines.append(f"{LAYOUTS[layout]}, {name}: {figures['times_dcp']:.1f} times DCP")
            lines += describe_spreads(figures["contenders"])
    return lines

"""The load modes, side by side, loading a checkpoint that was saved by rows into each layout."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import LOADS, load_trial, remove
from benchmarks.team import Setup, shardkeep_team
from benchmarks.trials import Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes

LAYOUTS = ("rows", "columns", "whole")
MODES = ("auto", "direct", "exchange", "rank0")


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    with shardkeep_team(setup, shapes) as team:
        team.ask("save", folder, "cached")
    result = {}
    for layout in LAYOUTS:
        with shardkeep_team(setup, shapes, layout) as team:
            chosen = {}
            for phase, prepare in LOADS.items():
                prepare(folder)
                chosen[phase] = team.ask("load", folder, "auto")[0]
            digest = team.ask("digest")
            trials: Trials = {
                mode: partial(load_trial, team, folder, digest, mode) for mode in MODES
            }
            spreads = interleave(trials, repeats)
        for phase in LOADS:
            medians = {mode: spread["median_s"] for mode, spread in spreads[phase].items()}
            result[f"{layout}_{phase}"] = {
                "auto_chose": chosen[phase],
                "auto_over_best": medians.pop("auto") / min(medians.values()),
                "contenders": spreads[phase],
            }
    remove(folder)
    return result


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for case, figures in result.items():
        lines.append(
            f"{case.replace('_', ' ')}: auto chose {figures['auto_chose']},"
            f" and took {figures['auto_over_best']:.2f} times as long as the best mode"
        )
        lines += describe_spreads(figures["contenders"])
    return lines

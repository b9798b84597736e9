"""Gather and scatter times of Shardkeep, PyTorch's state-dict calls and bare MPI, interleaved."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.team import Setup, Team, dcp_team, shardkeep_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes, size_of

PHASES = ("gather", "scatter")
BARE = "bare MPI"
# A contender that is spared the page faults that no real gather can avoid.
BARE_REUSING = "bare MPI, reused memory"


def touch_free_memory(size: int) -> None:
    """A virtual machine hands idle pages back to its host, and is slow to fault them in again.
    Without this, whichever contender follows a pause would pay for that."""
    np.ones(size + size // 2, np.uint8)


def round_trip(team: Team, size: int) -> Times:
    """Gathers, then scatters into cleared tensors, which must come back as they were."""
    digest = team.ask("digest")
    touch_free_memory(size)
    times = {"gather": team.time("gather")}
    team.ask("clear")
    times["scatter"] = team.time("scatter")
    team.ask("drop")
    if team.ask("digest") != digest:
        raise RuntimeError("the scatter gave other values than were gathered")
    return times


def bare_trial(team: Team, size: int, reusing: bool) -> Times:
    team.ask("bare", "prepare")
    touch_free_memory(size)
    if reusing:
        team.ask("bare", "gather")
    times = {phase: team.time("bare", phase) for phase in PHASES[: 1 if reusing else 2]}
    team.ask("drop")
    return times


def measure(shapes: Shapes, setup: Setup, repeats: int) -> dict[str, Any]:
    size = size_of(shapes)
    with shardkeep_team(setup, shapes) as ours, dcp_team(setup, shapes) as theirs:
        trials: Trials = {
            "shardkeep": partial(round_trip, ours, size),
            "dcp": partial(round_trip, theirs, size),
        }
        if setup.device == "cpu":
            trials[BARE] = partial(bare_trial, ours, size, False)
            trials[BARE_REUSING] = partial(bare_trial, ours, size, True)
        spreads = interleave(trials, repeats)

    result = {}
    for phase in PHASES:
        medians = {name: spread["median_s"] for name, spread in spreads[phase].items()}
        result[phase] = {
            "times_dcp": medians["dcp"] / medians["shardkeep"],
            "time_over_bare": medians["shardkeep"] / medians[BARE] if BARE in medians else None,
            "contenders": spreads[phase],
        }
    return result


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for phase, figures in result.items():
        lines.append(f"{phase}: {figures['times_dcp']:.1f} times as fast as DCP")
        if figures["time_over_bare"] is not None:
            lines[-1] += f", in {figures['time_over_bare']:.2f} times the time of bare MPI"
        lines += describe_spreads(figures["contenders"])
    return lines

"""Saves of a state that every rank holds whole, where Shardkeep hashes each copy and DCP none."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.speed import (
    IN_MEMORY,
    RAW_MODES,
    best_dcp_threads,
    best_of,
    checkpoint_trial,
    raw_trial,
    save_trial,
)
from benchmarks.stall import DCP_STAGERS, stall_trial
from benchmarks.team import Setup, dcp_team, python_team, shardkeep_team
from benchmarks.trials import Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes, size_of

CHECKS = ("whole", "sampled")


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    with (
        python_team(setup, shapes, "replicated") as ours,
        dcp_team(setup, shapes, "replicated") as theirs,
        # The ranks of `raw` hold one copy between them, which is what a save must write.
        shardkeep_team(setup, shapes) as raw,
    ):
        # If the copies differed, Shardkeep would write every one.
        if len({*ours.ask("digest"), *theirs.ask("digest")}) > 1:
            raise RuntimeError("the ranks hold different values")
        threads = best_dcp_threads(theirs, folder)
        savers = {f"shardkeep, {check}": (ours, check) for check in CHECKS}
        savers[f"dcp, {threads} threads"] = theirs, str(threads)
        trials: Trials = {}
        for name, (team, setting) in savers.items():
            checkpoint_trial(team, folder, setting, IN_MEMORY)
            trials[name] = partial(save_trial, team, folder, setting)
        for mode, count in RAW_MODES:
            trials[f"raw, {mode}, {count} threads"] = partial(
                raw_trial, raw, folder, mode, count, {}
            )
        saves = interleave(trials, repeats)["save"]

        trials = {"plain copy": lambda: {"stall": max(map(float, ours.ask("copy")))}}
        for check in CHECKS:
            trials[f"shardkeep, {check}"] = partial(stall_trial, ours, folder, check)
        for stager in DCP_STAGERS:
            trials[f"dcp, {stager} stager"] = partial(stall_trial, theirs, folder, stager)
        # The first save of each contender allocates its buffers, and is not counted.
        interleave(trials, 1)
        stalls = interleave(trials, repeats)["stall"]

    result = {"tensors": len(shapes), "bytes": size_of(shapes), "ranks": setup.ranks}
    ratios = {}
    for check in CHECKS:
        save, stall = (best_of(spreads, f"shardkeep, {check}") for spreads in (saves, stalls))
        ratios[check] = {
            "save_times_dcp": best_of(saves, "dcp") / save,
            "of_raw": best_of(saves, "raw") / save,
            "stall_times_copy": stall / best_of(stalls, "plain copy"),
            "dcp_stall_over_ours": best_of(stalls, "dcp") / stall,
        }
    return result | ratios | {"saves": saves, "stalls": stalls}


def describe(result: dict[str, Any]) -> list[str]:
    save = "save, {}: {save_times_dcp:.1f} times DCP, {of_raw:.0%} of the raw device"
    stall = (
        "stall, {}: {stall_times_copy:.2f} times a plain copy;"
        " DCP's is {dcp_stall_over_ours:.1f} times as long"
    )
    return [
        f"{result['tensors']} tensors, {result['bytes'] / 1e9:.2f} GB on each of"
        f" {result['ranks']} ranks",
        *(save.format(check, **result[check]) for check in CHECKS),
        *describe_spreads(result["saves"]),
        *(stall.format(check, **result[check]) for check in CHECKS),
        *describe_spreads(result["stalls"], digits=4),
    ]

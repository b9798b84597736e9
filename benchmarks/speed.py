"""Save and load times of Shardkeep, PyTorch's DCP and the raw device, interleaved."""

import os
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.team import Setup, Team, dcp_team, shardkeep_team
from benchmarks.trials import Spreads, Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes, size_of

PHASES = ("save", "cold_load", "warm_load")
DCP_THREADS = (1, 2, 4, 8)
RAW_MODES = (("direct", 2), ("direct", 4), ("direct", 8), ("buffered", 1), ("buffered", 4))


def drop_from_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bring_into_cache(folder: Path) -> None:
    buffer = bytearray(4 << 20)
    for path in folder.iterdir():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def remove(folder: Path) -> None:
    """Also waits for the file system to finish, so that the next trial does not pay for it."""
    shutil.rmtree(folder)
    os.sync()


LOADS = {"cold_load": drop_from_cache, "warm_load": bring_into_cache}


def load_trial(team: Team, folder: Path, digest: list[str], mode: str = "auto") -> Times:
    """Loads into cleared tensors, which must then have this digest."""
    times = {}
    for phase, prepare in LOADS.items():
        team.ask("clear")
        prepare(folder)
        times[phase] = team.time("load", folder, mode)
        if team.ask("digest") != digest:
            raise RuntimeError(f"the {phase} gave other values than were saved")
    return times


def checkpoint_trial(team: Team, folder: Path, setting: object) -> Times:
    digest = team.ask("digest")
    times = {"save": team.time("save", folder, setting)} | load_trial(team, folder, digest)
    remove(folder)
    return times


def raw_trial(team: Team, folder: Path, mode: str, threads: int) -> Times:
    folder.mkdir()
    times = {"save": team.time("write", folder, mode, threads)}
    for phase, prepare in LOADS.items():
        prepare(folder)
        times[phase] = team.time("read", folder, mode, threads)
    remove(folder)
    return times


def save_trial(team: Team, folder: Path, setting: object) -> Times:
    times = {"save": team.time("save", folder, setting)}
    remove(folder)
    return times


def best_dcp_threads(team: Team, folder: Path) -> int:
    """Its loads have no setting. Its first save, which fills its plan cache, is not counted."""
    save_trial(team, folder, 1)
    fastest = dict.fromkeys(DCP_THREADS, float("inf"))
    for threads in (*DCP_THREADS, *reversed(DCP_THREADS)):
        fastest[threads] = min(fastest[threads], save_trial(team, folder, threads)["save"])
    return min(fastest, key=fastest.__getitem__)


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    with shardkeep_team(setup, shapes) as ours, dcp_team(setup, shapes) as theirs:
        print("  finding DCP's best setting", file=sys.stderr)
        threads = best_dcp_threads(theirs, folder)
        save_trial(ours, folder, "cached")
        trials: Trials = {
            "shardkeep": partial(checkpoint_trial, ours, folder, "cached"),
            "shardkeep, new plan": partial(save_trial, ours, folder, "uncached"),
            f"dcp, {threads} threads": partial(checkpoint_trial, theirs, folder, threads),
        }
        for mode, count in RAW_MODES:
            trials[f"raw, {mode}, {count} threads"] = partial(raw_trial, ours, folder, mode, count)
        spreads = interleave(trials, repeats)

    result: dict[str, Any] = {
        "tensors": len(shapes),
        "bytes": size_of(shapes),
        "ranks": setup.ranks,
    }
    return result | {phase: summarise(spreads[phase]) for phase in PHASES}


def summarise(spreads: Spreads) -> dict[str, Any]:
    """For the raw device, the mode with the best median counts."""
    ours = spreads["shardkeep"]["median_s"]

    def best(kind: str) -> float:
        return min(spread["median_s"] for name, spread in spreads.items() if name.startswith(kind))

    return {"of_raw": best("raw") / ours, "times_dcp": best("dcp") / ours, "contenders": spreads}


def describe(result: dict[str, Any]) -> list[str]:
    lines = [
        f"{result['tensors']} tensors, {result['bytes'] / 1e9:.2f} GB, {result['ranks']} ranks"
    ]
    for phase in PHASES:
        figures = result[phase]
        lines.append(
            f"{phase.replace('_', ' ')}: {figures['of_raw']:.0%} of the raw device,"
            f" {figures['times_dcp']:.1f} times DCP"
        )
        lines += describe_spreads(figures["contenders"])
    return lines

"""Save and load times of Shardkeep, its peers and the raw device, interleaved."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.team import Setup, Team, dcp_team, peer_team, python_team, shardkeep_team
from benchmarks.trials import Spreads, Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes, size_of

PHASES = ("save", "cold_load", "warm_load")
DCP_THREADS = (1, 2, 4, 8)
RAW_MODES = (("direct", 2), ("direct", 4), ("direct", 8), ("buffered", 1), ("buffered", 4))
FILLING, FILLING_THREADS = "filling read", (1, 4)
# For each peer, the options to try for its save, and those for its load.
PEERS = {
    "torch.save": (("no CRC",), ("mmap", "read")),
    "safetensors": (("default",), ("mmap",)),
    "fastsafetensors": (("1 thread", "4 threads", "8 threads"), ("direct", "buffered")),
    "torch-checkpointing": (("buffered",), ("mmap", "read")),
}

Loads = dict[str, Callable[[Path], None]]
T = TypeVar("T")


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
    """Removes a folder, and syncs, so that the next trial does not pay for the removal."""
    shutil.rmtree(folder)
    os.sync()


LOADS: Loads = {"cold_load": drop_from_cache, "warm_load": bring_into_cache}
IN_MEMORY: Loads = {"warm_load": bring_into_cache}


def load_trial(
    team: Team, folder: Path, digest: list[str], mode: str = "auto", loads: Loads = LOADS
) -> Times:
    """Times loads into cleared tensors, which must then have the hash `digest`."""
    times = {}
    for phase, prepare in loads.items():
        team.ask("clear")
        prepare(folder)
        times[phase] = team.time("load", folder, mode)
        if team.ask("digest") != digest:
            raise RuntimeError(f"the {phase} gave other values than were saved")
    return times


def checkpoint_trial(
    team: Team,
    folder: Path,
    setting: object,
    loads: Loads = LOADS,
    modes: dict[str, str] | None = None,
) -> Times:
    """Times a save, and then each of `loads`. `modes` has the setting of each load."""
    digest = team.ask("digest")
    times = {"save": team.time("save", folder, setting)}
    for phase, prepare in loads.items():
        mode = modes[phase] if modes else "auto"
        times |= load_trial(team, folder, digest, mode, {phase: prepare})
    remove(folder)
    return times


def raw_trial(team: Team, folder: Path, mode: str, threads: int, loads: Loads) -> Times:
    folder.mkdir()
    times = {"save": team.time("write", folder, mode, threads)}
    for phase, prepare in loads.items():
        prepare(folder)
        times[phase] = team.time("read", folder, mode, threads)
    remove(folder)
    return times


def filling_trial(team: Team, folder: Path, threads: int) -> Times:
    """Times a bare read from the page cache into as much memory as the state takes."""
    folder.mkdir()
    team.ask("write", folder, "buffered", 1)
    team.ask("clear")
    bring_into_cache(folder)
    times = {"warm_load": team.time("fill", folder, threads)}
    remove(folder)
    return times


def save_trial(team: Team, folder: Path, setting: object) -> Times:
    times = {"save": team.time("save", folder, setting)}
    remove(folder)
    return times


def fastest(settings: Iterable[T], trial: Callable[[T], Times]) -> dict[str, T]:
    """Tries each setting twice, and returns for each phase the setting with the best time."""
    order = list(settings)
    tries = [(setting, trial(setting)) for setting in (*order, *reversed(order))]
    return {phase: min(tries, key=lambda one: one[1][phase])[0] for phase in tries[0][1]}


def best_dcp_threads(team: Team, folder: Path) -> int:
    """Returns the number of threads with which DCP saves fastest.

    DCP's loads have no setting. Its first save, which fills its plan cache, is not counted.
    """
    save_trial(team, folder, 1)
    return fastest(DCP_THREADS, partial(save_trial, team, folder))["save"]


def tuned_peer(team: Team, folder: Path, peer: str, loads: Loads) -> Trials:
    for_saving, for_loading = ([f"{peer}, {option}" for option in of] for of in PEERS[peer])
    setting = fastest(for_saving, partial(save_trial, team, folder))["save"]
    team.ask("save", folder, setting)
    digest = team.ask("digest")
    modes = fastest(for_loading, lambda mode: load_trial(team, folder, digest, mode, loads))
    remove(folder)
    name = setting + "; " + ", ".join(mode.split(", ")[1] for mode in modes.values())
    return {name: partial(checkpoint_trial, team, folder, setting, loads, modes)}


def measure(
    shapes: Shapes, setup: Setup, repeats: int, folder: Path, loads: Loads = LOADS
) -> dict[str, Any]:
    with (
        shardkeep_team(setup, shapes) as ours,
        python_team(setup, shapes, "rows") as package,
        dcp_team(setup, shapes) as dcp,
        peer_team(setup, shapes) as peers,
    ):
        print("  finding the peers' best settings", file=sys.stderr)
        threads = best_dcp_threads(dcp, folder)
        for team in ours, package:
            save_trial(team, folder, "cached")
        trials: Trials = {
            "shardkeep": partial(checkpoint_trial, ours, folder, "cached", loads),
            "shardkeep, new plan": partial(save_trial, ours, folder, "uncached"),
            "shardkeep, python": partial(checkpoint_trial, package, folder, "cached", loads),
            f"dcp, {threads} threads": partial(checkpoint_trial, dcp, folder, threads, loads),
        }
        for peer in PEERS:
            trials |= tuned_peer(peers, folder, peer, loads)
        for mode, count in RAW_MODES:
            if mode == "buffered" or loads is LOADS:
                name = f"raw, {mode}, {count} threads"
                trials[name] = partial(raw_trial, ours, folder, mode, count, loads)
        for count in FILLING_THREADS if setup.device == "cpu" else ():
            trials[f"{FILLING}, {count} threads"] = partial(filling_trial, ours, folder, count)
        phases = interleave(trials, repeats)

    result = {"tensors": len(shapes), "bytes": size_of(shapes), "ranks": setup.ranks}
    return result | {phase: summarise(spreads) for phase, spreads in phases.items()}


def best_of(spreads: Spreads, *kinds: str) -> float:
    """Returns the best median of the contenders whose names start with one of `kinds`."""
    return min(spread["median_s"] for name, spread in spreads.items() if name.startswith(kinds))


def summarise(spreads: Spreads) -> dict[str, Any]:
    ours, package = (spreads[name]["median_s"] for name in ("shardkeep", "shardkeep, python"))
    is_filled = any(name.startswith(FILLING) for name in spreads)
    return {
        "time_over_filling": ours / best_of(spreads, FILLING) if is_filled else None,
        "of_raw": best_of(spreads, "raw") / ours,
        "times_dcp": best_of(spreads, "dcp") / ours,
        "python_times_dcp": best_of(spreads, "dcp") / package,
        "python_times_best_peer": best_of(spreads, "dcp", *PEERS) / package,
        "contenders": spreads,
    }


def describe(result: dict[str, Any]) -> list[str]:
    lines = [
        f"{result['tensors']} tensors, {result['bytes'] / 1e9:.2f} GB, {result['ranks']} ranks"
    ]
    summary = (
        "{}: {of_raw:.0%} of the raw device, {times_dcp:.1f} times DCP; from Python,"
        " {python_times_dcp:.1f} times DCP and {python_times_best_peer:.2f} times the best peer"
    )
    for phase in filter(result.__contains__, PHASES):
        lines.append(summary.format(phase.replace("_", " "), **result[phase]))
        if (ratio := result[phase]["time_over_filling"]) is not None:
            lines[-1] += f"; {ratio:.2f} times the time of a read that fills as much memory"
        lines += describe_spreads(result[phase]["contenders"])
    return lines

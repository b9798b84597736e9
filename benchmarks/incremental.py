"""Incremental saves beside full ones: on `lora` with a slow store, and on `dense`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.speed import remove
from benchmarks.team import Setup, Team, shardkeep_team
from benchmarks.trials import Times, describe_spreads, interleave

BANDWIDTH = 200e6
KEPT = 10
KINDS = [(kind, how) for how in ("background", "blocking") for kind in ("incremental", "full")]


def save_trial(team: Team, folder: Path, changing: str, kind: str, how: str) -> Times:
    """Changes the tensors with `changing` in their names, and times a save up to its commit."""
    team.ask("change", changing)
    os.sync()
    answers = [answer.split() for answer in team.ask("step", folder / f"{kind}-{how}", kind, how)]
    return {"save": max(float(seconds) for seconds, _ in answers), "written": float(answers[0][1])}


def room_of(folder: Path) -> int:
    """The bytes of the files under `folder`, with each counted once however many names it has."""
    files = [path.lstat() for path in folder.rglob("*")]
    return sum({file.st_ino: file.st_size for file in files}.values())


def measure_lora(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    shapes = workloads.lora()
    with shardkeep_team(setup, shapes) as team:
        trials = {", ".join(k): partial(save_trial, team, folder, "lora", *k) for k in KINDS}
        interleave(dict(trials), KEPT)
        room = {kind: room_of(folder / f"{kind}-background") for kind in ("incremental", "full")}
        team.ask("limit", BANDWIDTH / setup.ranks)
        phases = interleave(dict(trials), repeats)
    remove(folder)
    changed = workloads.size_of({name: shape for name, shape in shapes.items() if "lora" in name})
    return {
        "written_over_changed": phases["written"]["incremental, background"]["max_s"] / changed,
        "room_over_one": room["incremental"] / (room["full"] / KEPT),
        "saves": phases["save"],
    }


def measure_dense(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    def trial(kind: str, how: str) -> Times:
        times = save_trial(team, folder, "", kind, how)
        # Ten checkpoints of each contender would fill the disk.
        for old in sorted((folder / f"{kind}-{how}").glob("step-*"))[:-2]:
            remove(old)
        return times

    with shardkeep_team(setup, workloads.dense()) as team:
        trials = {", ".join(kind): partial(trial, *kind) for kind in KINDS}
        # The first background save of a process also pays for the snapshot's memory.
        save_trial(team, folder / "warm", "", "full", "background")
        first = interleave(dict(trials), 1)["save"]
        saves = interleave(dict(trials), repeats)["save"]
    remove(folder)
    return {"saves": saves, "first": first}


def measure(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    return {
        "lora": measure_lora(setup, repeats, folder),
        "dense": measure_dense(setup, repeats, folder),
    }


def describe(result: dict[str, Any]) -> list[str]:
    def full_over_incremental(workload: str, how: str) -> float:
        saves = result[workload]["saves"]
        return float(saves[f"full, {how}"]["median_s"] / saves[f"incremental, {how}"]["median_s"])

    lines = [
        "lora: a save writes {written_over_changed:.3f} times the changed bytes, and the first"
        " ten checkpoints take {room_over_one:.2f} times the room of one".format(**result["lora"]),
        *describe_spreads(result["lora"]["saves"]),
        "dense:",
        *describe_spreads(result["dense"]["saves"]),
        "dense, the first save of a job:",
        *describe_spreads(result["dense"]["first"]),
    ]
    for how in "background", "blocking":
        faster, cost = full_over_incremental("lora", how), 1 / full_over_incremental("dense", how)
        lines.append(f"{how}: {faster:.1f} times as fast on lora; {cost - 1:+.1%} time on dense")
    return lines

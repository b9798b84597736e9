"""The local tier on `dense`, with each rank as a node: the stall, and the time of a resume."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.speed import remove
from benchmarks.stall import DCP_STAGERS, slowest
from benchmarks.team import Setup, Team, dcp_team, shardkeep_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave

BANDWIDTH = 200e6
# For the model: the GPU hours between two failures, and the seconds of a training step.
GPU_HOURS_PER_FAILURE = 16_384 * 54 * 24 / 419
STEP_S = 5.0
GPUS = (1024, 16_384)


def save_trial(team: Team) -> Times:
    answers = [list(map(float, answer.split())) for answer in team.ask("tier", "save")]
    return {"stall": max(one[0] for one in answers), "save": max(one[1] for one in answers)}


def dcp_save_trial(team: Team, folder: Path, stager: str) -> Times:
    shutil.rmtree(folder, ignore_errors=True)
    stall = slowest(team, "start", folder, stager)
    return {"stall": stall, "save": stall + team.time("stall", "finish")}


def resume_trial(team: Team, root: Path, nodes: Path | None, loses_node: bool) -> Times:
    """Times a new Checkpointer's resume. The run folder has the step too, so nothing is copied."""
    wanted = team.ask("digest")
    team.ask("clear")
    if nodes is not None and loses_node:
        (nodes / "0").rename(nodes / "lost")
    opening = team.time("tier", "open", root, *([nodes] if nodes else []))
    answers = [answer.split() for answer in team.ask("tier", "resume")]
    team.ask("tier", "leave")
    if team.ask("digest") != wanted or answers[0][1] != ("local" if nodes else "root"):
        raise RuntimeError("the resume gave other numbers, or took them from elsewhere")
    if nodes is not None and loses_node:
        shutil.rmtree(nodes / "0")
        (nodes / "lost").rename(nodes / "0")
    return {"resume": opening + max(float(answer[0]) for answer in answers)}


def measure(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    shapes = workloads.dense()
    with (
        tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as name,
        shardkeep_team(setup, shapes) as ours,
    ):
        nodes, of_dcp = Path(name), Path(name, "dcp")
        with dcp_team(setup, shapes) as theirs:
            ours.ask("tier", "open", folder, nodes)
            trials: Trials = {
                "plain copy": lambda: {"stall": slowest(ours, "copy")},
                "local tier": partial(save_trial, ours),
            }
            for stager in DCP_STAGERS:
                trial = partial(dcp_save_trial, theirs, of_dcp, stager)
                trials[f"dcp on tmpfs, {stager} stager"] = trial
            first = interleave(trials, 1)["stall"]["local tier"]["median_s"]
            result: dict[str, Any] = interleave(trials, repeats)
            ours.ask("tier", "leave")

            ours.ask("limit", BANDWIDTH / setup.ranks)
            resumes: Trials = {
                "root": partial(resume_trial, ours, folder, None, False),
                "local tier": partial(resume_trial, ours, folder, nodes, False),
                "local tier, a node lost": partial(resume_trial, ours, folder, nodes, True),
                "dcp on tmpfs": lambda: {"resume": theirs.time("load", of_dcp, "auto")},
            }
            result |= interleave(resumes, repeats)
    remove(folder)
    root_save = workloads.size_of(shapes) / BANDWIDTH
    return result | {"first_stall_s": first, "root_save_s": root_save, "ranks": setup.ranks}


def lost_share(gpus: int, stall: float, lag: float, resume: float, least: float) -> float:
    """The share of a job's time that goes on stalls, on repeated work and on resumes.

    A save is usable `lag` seconds after it began. Saves come at the interval that loses least,
    which is no shorter than `least` or a step.
    """
    between_failures = GPU_HOURS_PER_FAILURE * 3600 / gpus
    interval = max(float((2 * stall * between_failures) ** 0.5), least, STEP_S)
    return stall / interval + (interval / 2 + lag + resume) / between_failures


def describe(result: dict[str, Any]) -> list[str]:
    stall, save, resume = (
        {name: spread["median_s"] for name, spread in result[phase].items()}
        for phase in ("stall", "save", "resume")
    )
    lines = [
        f"the stall is {stall['local tier'] / stall['plain copy']:.2f} plain copies,"
        f" and {result['first_stall_s']:.2f} s in a job's first save",
        *describe_spreads(result["stall"], digits=4),
        "until the save has ended:",
        *describe_spreads(result["save"]),
        f"a resume is {resume['root'] / resume['local tier']:.1f} times as fast as from the root,"
        f" and {resume['root'] / resume['local tier, a node lost']:.1f} times with a node lost",
        *describe_spreads(result["resume"]),
        "a model of the training time that is lost:",
    ]
    for gpus in GPUS:
        for scale in 1, 10, 100:
            slow, fast = result["root_save_s"] * scale, save["local tier"]
            without = lost_share(gpus, stall["local tier"], slow, resume["root"] * scale, slow)
            tier = lost_share(
                gpus, stall["local tier"], fast, resume["local tier, a node lost"], fast
            )
            speed = f"{BANDWIDTH / result['ranks'] / scale / 1e6:.0f} MB/s for each GPU"
            lines.append(
                f"  {gpus:,} GPUs, {speed}: {without:.2%} without the tier, {tier:.2%} with it"
            )
    return lines

"""Saving to and loading from a MinIO server on loopback, beside DCP over s3fs."""

import os
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.from_python import summarise
from benchmarks.team import Setup, Team, dcp_team, python_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes
from tools.minio import Server, serving
from tools.s3_proxy import proxying

URL = "s3://checkpoints/c"
DELAY_S = 0.02
DCP_THREADS = (1, 4)


def trial(team: Team, server: Server, setting: object, seen: list[str], counts: Times) -> Times:
    """Times a save and a load. Sets `counts` to how many requests the proxy saw in each."""
    digest = team.ask("digest")
    times = {}
    for phase, argument in ("save", setting), ("load", "auto"):
        seen.clear()
        times[phase] = team.time(phase, URL, argument)
        counts[phase] = len(seen)
        if phase == "save":
            team.ask("clear")
    if team.ask("digest") != digest:
        raise RuntimeError("the load gave other values than were saved")
    client = server.client()
    for stored in client.list_objects_v2(Bucket="checkpoints")["Contents"]:
        client.delete_object(Bucket="checkpoints", Key=stored["Key"])
    server.empty_trash()
    os.sync()
    return times


def measure_at(
    endpoint: str, server: Server, seen: list[str], shapes: Shapes, setup: Setup, repeats: int
) -> dict[str, Any]:
    settings = server.environment() | dict.fromkeys(
        ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"), endpoint
    )
    with (
        mock.patch.dict(os.environ, settings),
        python_team(setup, shapes, "rows") as ours,
        dcp_team(setup, shapes) as theirs,
    ):
        contenders = {"shardkeep": (ours, 0)} | {
            f"dcp, {n} threads": (theirs, n) for n in DCP_THREADS
        }
        counts: dict[str, Times] = {name: {} for name in contenders}
        trials: Trials = {
            name: partial(trial, team, server, setting, seen, counts[name])
            for name, (team, setting) in contenders.items()
        }
        # The first save of each team makes its plan and its connections, and is not counted.
        interleave(dict(list(trials.items())[:2]), 1)
        phases = interleave(trials, repeats)
    return {
        phase: summarise(spreads) | {"requests": {name: of[phase] for name, of in counts.items()}}
        for phase, spreads in phases.items()
    }


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    with serving(folder / str(len(shapes))) as server, proxying(server.endpoint) as proxy:
        proxy.delay = DELAY_S
        return {
            way: measure_at(to.endpoint, server, proxy.seen, shapes, setup, repeats)
            for way, to in (("direct", server), ("delayed", proxy))
        }


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for way, phases in result.items():
        for phase, figures in phases.items():
            requests = f"; requests: {figures['requests']}" if way == "delayed" else ""
            lines.append(f"{way}, {phase}: {figures['times_dcp']:.1f} times DCP{requests}")
            lines += describe_spreads(figures["contenders"])
    return lines

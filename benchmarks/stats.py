"""The speed of `shardkeep inspect --stats` beside `shardkeep verify`, on `dense` in two dtypes."""

import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.speed import drop_from_cache, remove
from benchmarks.team import Setup, shardkeep_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave

COMMANDS = {"verify": ["verify"], "stats": ["inspect", "--stats"]}


def command_trial(words: list[str], checkpoint: Path) -> Times:
    drop_from_cache(checkpoint)
    start = time.perf_counter()
    subprocess.run(["shardkeep", *words, checkpoint], check=True, stdout=subprocess.DEVNULL)
    return {checkpoint.name: time.perf_counter() - start}


def measure(setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    wide, narrow = folder / "float32", folder / "bfloat16"
    with shardkeep_team(setup, workloads.dense()) as team:
        team.ask("save", wide, "cached")
    convert = ["shardkeep", "convert", wide, narrow, "--dtype", "bf16"]
    subprocess.run(list(map(str, convert)), check=True, stdout=subprocess.DEVNULL)
    result: dict[str, Any] = {}
    for checkpoint in wide, narrow:
        trials: Trials = {n: partial(command_trial, w, checkpoint) for n, w in COMMANDS.items()}
        result |= interleave(trials, repeats)
    remove(folder)
    return result


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for dtype, spreads in result.items():
        share = spreads["verify"]["median_s"] / spreads["stats"]["median_s"]
        lines += [f"{dtype}: --stats runs at {share:.0%} of verify", *describe_spreads(spreads)]
    return lines

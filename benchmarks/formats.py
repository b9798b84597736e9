"""Times of Shardkeep and DCP to load a DCP folder, and to convert it to one torch.save file."""

import os
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.from_python import summarise
from benchmarks.speed import LOADS, load_trial, remove
from benchmarks.team import Setup, dcp_team, python_team
from benchmarks.trials import Times, Trials, describe_spreads, interleave
from benchmarks.workloads import Shapes


def stock_convert(folder: Path, file: Path) -> None:
    """Converts with PyTorch's own function, and syncs the file, which that function does not."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(folder, file)
    with file.open("rb") as written:
        os.fsync(written.fileno())


def convert_trial(convert: Callable[[Path, Path], object], folder: Path) -> Times:
    times = {}
    for phase, prepare in LOADS.items():
        (out := folder.with_name("out")).mkdir()
        prepare(folder)
        start = time.perf_counter()
        convert(folder, out / "whole.pt")
        times[phase.replace("load", "convert")] = time.perf_counter() - start
        remove(out)
    return times


def measure(shapes: Shapes, setup: Setup, repeats: int, folder: Path) -> dict[str, Any]:
    import shardkeep as sk

    with python_team(setup, shapes, "rows") as ours, dcp_team(setup, shapes) as theirs:
        theirs.ask("save", folder, 1)
        ours.ask("load", folder, "auto")
        if sorted(ours.ask("digest")) != sorted(theirs.ask("digest")):
            raise RuntimeError("the load gave other values than were saved")
        loads: Trials = {
            name: partial(load_trial, team, folder, team.ask("digest"))
            for name, team in (("shardkeep", ours), ("dcp", theirs))
        }
        phases = interleave(loads, repeats)
    converts: Trials = {
        "shardkeep": partial(convert_trial, sk.convert, folder),
        "dcp_to_torch_save": partial(convert_trial, stock_convert, folder),
    }
    phases |= interleave(converts, repeats)
    remove(folder)
    return {phase: summarise(spreads) for phase, spreads in phases.items()}


def describe(result: dict[str, Any]) -> list[str]:
    lines = []
    for phase, figures in result.items():
        lines.append(f"{phase.replace('_', ' ')}: {figures['times_dcp']:.1f} times DCP")
        lines += describe_spreads(figures["contenders"])
    return lines

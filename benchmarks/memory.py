"""How much a save and a load add to a rank's peak resident memory, in a fresh process.

As a program, this makes one call on a large plain value, and prints the copies of it at the peak.
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed import drop_from_cache, remove
from benchmarks.team import Setup, shardkeep_team
from benchmarks.workloads import Shapes, dense, many, scaled, size_of

VALUE_BYTES = 300_000_000
VALUE_KINDS = ("numpy", "bytes")
# The calls to measure, in order. The load reads what the saves have written.
VALUE_CALLS = ("save", "async_save", "load")


def available_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) << 10


def extra_mib(shapes: Shapes, setup: Setup, folder: Path) -> float:
    with shardkeep_team(setup, shapes) as team:
        team.ask("mark")
        team.ask("save", folder, "cached")
        drop_from_cache(folder)
        team.ask("load", folder, "auto")
        peak = max(map(int, team.ask("peak")))
    remove(folder)
    return peak / (1 << 20)


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def copies_here(kind: str, call: str, folder: str) -> float:
    """Returns the copies of the value at the peak, besides the one the caller has or gets."""
    import numpy as np

    import shardkeep as sk

    state: dict[str, Any] = {"value": None}
    before = status_bytes("VmRSS")
    if call == "load":
        sk.load(state, folder)
    else:
        state["value"] = np.ones(VALUE_BYTES, np.uint8) if kind == "numpy" else b"1" * VALUE_BYTES
        if call == "save":
            sk.save(state, folder, overwrite=True)
        else:
            sk.async_save(state, folder, overwrite=True).result()
    return (status_bytes("VmHWM") - before) / VALUE_BYTES - 1


def value_copies(folder: Path) -> dict[str, float]:
    copies = {}
    for kind in VALUE_KINDS:
        for call in VALUE_CALLS:
            command = [sys.executable, "-m", "benchmarks.memory", kind, call, str(folder)]
            printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
            copies[f"{kind}_{call}_copies"] = float(printed)
        remove(folder)
    return copies


def measure(setup: Setup, folder: Path) -> dict[str, float | None]:
    """Returns MiB for each workload (None if it does not fit here), and copies of large values."""
    states = {
        "dense": dense(),
        "dense_x10": scaled(dense(), 10),
        "many": many(),
        "many_x10": scaled(many(), 10),
    }
    tensors = {
        f"{name}_mib": extra_mib(shapes, setup, folder)
        if 1.2 * size_of(shapes) < available_memory()
        else None
        for name, shapes in states.items()
    }
    return {**tensors, **value_copies(folder)}


def describe(result: dict[str, float | None]) -> list[str]:
    lines = []
    for key, figure in result.items():
        name, unit = key.rsplit("_", 1)
        if figure is None:
            lines.append(f"{name:16} too large for this machine")
        elif unit == "mib":
            lines.append(f"{name:16} {figure:.0f} MiB")
        else:
            lines.append(f"{name:16} {figure:.2f} extra copies of {VALUE_BYTES // 10**6} MB")
    return lines


if __name__ == "__main__":
    print(copies_here(*sys.argv[1:]))

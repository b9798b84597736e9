"""The peak memory of `shardkeep convert` on 12 GB, of which one tensor has 3 GB."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.speed import remove

BUDGETS = ("256M", "16M")
# The target formats. Each step converts what the step before wrote.
STEPS = ("dcp", "torch", "hf", "safetensors", "native")
# A child's peak memory starts at its parent's size, so a small parent launches the command.
LAUNCHER = (
    "import os, sys; child = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
    "_, status, usage = os.wait4(child, 0);"
    "print(usage.ru_maxrss); sys.exit(status != 0)"
)


def peak_mib(*arguments: object) -> float:
    command = [sys.executable, "-S", "-c", LAUNCHER, "shardkeep", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return int(result.stdout.split()[-1]) / 1024


def measure(folder: Path) -> dict[str, Any]:
    import torch

    import shardkeep as sk

    state = {f"layers.{i}.weight": torch.rand(4096).expand(4096, -1) for i in range(135)}
    state["embedding"] = torch.rand(4096).expand(183_106, -1)
    source = folder / "0" / "data"
    sk.save(state, source)
    idle = peak_mib("--version")
    results = {}
    for number, (budget, to) in enumerate(((b, to) for b in BUDGETS for to in STEPS), 1):
        target = folder / str(number) / "data"
        start = time.perf_counter()
        peak = peak_mib("convert", source, target, "--to", to, "--memory", budget)
        results[f"{STEPS[STEPS.index(to) - 1]} to {to}, {budget}"] = {
            "above_idle_mib": peak - idle,
            "seconds": time.perf_counter() - start,
        }
        remove(source.parent)
        source = target
    return {"idle_mib": idle, "conversions": results}


def describe(result: dict[str, Any]) -> list[str]:
    line = "{:32}{above_idle_mib:5.0f} MiB more, {seconds:.1f} s"
    conversions = result["conversions"].items()
    return [
        f"idle: {result['idle_mib']:.0f} MiB",
        *(line.format(name, **of) for name, of in conversions),
    ]

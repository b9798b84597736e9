"""Planning and index costs of simulated jobs. plan.cc does one run."""

import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

LAYOUTS = ("fsdp", "fsdp-tp", "zero")


def measure_layout(
    layout: str, ranks: int, tensors: int, repeats: int, folder: Path
) -> dict[str, float]:
    runs = []
    for _ in range(repeats):
        command = ["shardkeep_bench_plan", str(folder), layout, str(ranks), str(tensors)]
        runs.append([float(word) for word in subprocess.check_output(command, text=True).split()])
        shutil.rmtree(folder)
    plan_s, index_bytes, open_s = (statistics.median(column) for column in zip(*runs, strict=True))
    return {"plan_s": plan_s, "index_bytes": int(index_bytes), "open_s": open_s}


def measure(
    layout: str | None, ranks: int, tensors: int, repeats: int, folder: Path
) -> dict[str, Any]:
    """The figures at the top level are those of `layout`, or of FSDP if all layouts are run."""
    names = LAYOUTS if layout is None else (layout,)
    layouts = {name: measure_layout(name, ranks, tensors, repeats, folder) for name in names}
    return {
        "ranks": ranks,
        "tensors": tensors,
        "layout": names[0],
        **layouts[names[0]],
        "layouts": layouts,
    }


def describe(result: dict[str, Any]) -> list[str]:
    row = "{:8} plan {plan_s:.4f} s   index {index_bytes:,} bytes   open {open_s:.4f} s"
    rows = [row.format(name, **figures) for name, figures in result["layouts"].items()]
    return [f"{result['ranks']} simulated ranks, {result['tensors']} tensors", *rows]

"""Planning and index costs of simulated jobs. plan.cc does one run."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

LAYOUTS = ("fsdp", "fsdp-tp", "zero", "405b", "moe")


def measure_layout(
    layout: str, ranks: int, tensors: int, repeats: int, folder: Path
) -> dict[str, float]:
    runs = []
    for _ in range(repeats):
        command = ["shardkeep_bench_plan", str(folder), layout, str(ranks), str(tensors)]
        runs.append(json.loads(subprocess.check_output(command)))
        shutil.rmtree(folder)
    medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return {name: int(n) if n.is_integer() else n for name, n in medians.items()}


def measure(
    layout: str | None, ranks: int, tensors: int, repeats: int, folder: Path
) -> dict[str, Any]:
    """The figures at the top level are those of `layout`, or of FSDP if all layouts are run."""
    names = LAYOUTS if layout is None else (layout,)
    layouts = {name: measure_layout(name, ranks, tensors, repeats, folder) for name in names}
    return {
        "ranks": ranks,
        "layout": names[0],
        **layouts[names[0]],
        "layouts": layouts,
    }


def describe(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['ranks']} simulated ranks"]
    for name, figures in result["layouts"].items():
        lines += [
            f"{name}: {figures['tensors']:,} tensors, {figures['state_bytes'] / 1e12:.2f} TB",
            "  plan {plan_s:.4f} s, index {index_bytes:,} bytes, open {open_s:.4f} s,"
            " peak memory {mib:.0f} MiB".format(mib=figures["peak_bytes"] / 2**20, **figures),
            "  a loading rank opens {load_files} files, and reads {read_over_wanted:.2f} times"
            " what it wants".format(**figures),
        ]
        for call in "first_save", "later_save", "load":
            messages, size = figures[f"{call}_messages"], figures[f"{call}_bytes"]
            lines.append(f"  {call} at rank 0: {messages:,} messages, {size / 1e6:.1f} MB")
    return lines

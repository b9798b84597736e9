"""Planning and index costs of simulated jobs. plan.cc does one run."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

LAYOUTS = ("fsdp", "fsdp-tp", "zero", "405b", "moe", "exchanges")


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
    return {"ranks": ranks, "layout": names[0], **layouts[names[0]], "layouts": layouts}


def _megabytes(figures: dict[str, float]) -> dict[str, Any]:
    return {
        name: f"{value / 1e6:.2f} MB" if name.endswith("_bytes") else value
        for name, value in figures.items()
    }


def _describe_layout(name: str, figures: dict[str, float]) -> list[str]:
    lines = [
        "  a first save's plan: {plan_s:.3f} s; the index has {index_bytes}",
        "  rank 0 gets {received_bytes}, sends {sent_bytes} and keeps {held_bytes};"
        " its peak is {peak_bytes}, and another rank's {other_peak_bytes}",
        "  a load's plan: {open_s:.3f} s and {open_peak_bytes}; a rank opens {load_files} files,"
        " and reads {read_over_wanted:.2f} times what it wants",
    ]
    title = f"{name}: {figures['tensors']:,} tensors, {figures['state_bytes'] / 1e12:.2f} TB"
    return [title, *(line.format(**_megabytes(figures)) for line in lines)]


def _describe_exchanges(figures: dict[str, float]) -> list[str]:
    shown = _megabytes(figures)
    lines = [
        "exchanges, at rank 0:",
        "  auto: {auto_s:.3f} s, {auto_peak_bytes}; sends {auto_sent_bytes}".format(**shown),
    ]
    for call in "rank0", "gather", "scatter":
        first, peak, waves, each = (
            shown[f"{call}_{what}"] for what in ("s", "peak_bytes", "waves", "wave_s")
        )
        lines.append(f"  {call}: {first:.3f} s, {peak}; {waves:,} waves of {each:.3f} s")
    return lines


def describe(result: dict[str, Any]) -> list[str]:
    lines = [f"{result['ranks']} simulated ranks"]
    for name, figures in result["layouts"].items():
        is_layout = name != "exchanges"
        lines += _describe_layout(name, figures) if is_layout else _describe_exchanges(figures)
    return lines

"""A chart of the results of `dense`, `many` and `tmpfs`."""

from pathlib import Path
from typing import Any

from benchmarks.speed import PHASES, best_of
from benchmarks.workloads import WORKLOADS

# The label and colour of each bar, by the start of a contender's name.
BARS = {
    "shardkeep, python": ("Shardkeep", "#0b6e99"),
    "safetensors": ("safetensors, per rank", "#9aa5ad"),
    "fastsafetensors": ("fastsafetensors, per rank", "#9aa5ad"),
    "torch.save": ("torch.save, per rank", "#9aa5ad"),
    "torch-checkpointing": ("torch-checkpointing", "#9aa5ad"),
    "dcp": ("DCP", "#9aa5ad"),
    "raw": ("raw device", "#dde2e6"),
}


def panels_of(results: dict[str, Any], workload: str) -> dict[str, Any]:
    targets = {
        "disk": results.get(workload, {}),
        "tmpfs": results.get("tmpfs", {}).get(workload, {}),
    }
    return {
        f"{workload}: {phase.replace('_', ' ')}, {target}": result[phase]["contenders"]
        for target, result in targets.items()
        for phase in PHASES
        if phase in result
    }


def draw(results: dict[str, Any], file: Path) -> None:
    """Writes the chart to `file`, whose extension gives the format."""
    import matplotlib
    from matplotlib.figure import Figure

    rows = [panels for workload in WORKLOADS if (panels := panels_of(results, workload))]
    columns = max(map(len, rows))
    figure = Figure(figsize=(1.6 + 2.1 * columns, 0.4 + 1.9 * len(rows)), layout="constrained")
    figure.suptitle("Seconds, median. Shorter is better", fontsize=10)
    grid = figure.subplots(len(rows), columns, sharey=True, squeeze=False)
    labels, colours = zip(*BARS.values(), strict=True)
    for row, panels in zip(grid, rows, strict=True):
        for axes, (title, spreads) in zip(row, panels.items(), strict=False):
            seconds = [best_of(spreads, kind) for kind in BARS]
            bars = axes.barh(labels, seconds, color=colours)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
            axes.set_title(title, fontsize=9, loc="left")
            axes.set(xlim=(0, 1.25 * max(seconds)), xticks=[], ylim=(len(BARS) - 0.4, -0.6))
            axes.tick_params(length=0, labelsize=9)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shardkeep"}):
        figure.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)

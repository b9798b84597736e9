"""Runs benchmarks: dense, many (save and load, beside the peers), tmpfs (the same in memory), stall
(of a save in the background), first (the stall of a job's first save), replicated (save and stall,
with dense whole on every rank), transfers (gather and scatter), modes (of a load), python (save,
load and stall from there), formats (on a folder of DCP), s3, memory, growth, convert (its memory),
plan, runs (a save into a long run), incremental (saves, beside full ones), stats (beside verify),
tier (the local tier). With no name, runs them all. With --device cuda there is also gpu (staging
and snapshots, beside bare copies). frameworks (the plug-ins' stalls) installs further packages, and
runs only if it is named."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import (
    bucket,
    chart,
    conversion,
    first_save,
    formats,
    frameworks,
    from_python,
    gpu,
    growth,
    incremental,
    memory,
    modes,
    planning,
    replicated,
    runs,
    speed,
    stall,
    stats,
    tier,
    transfers,
)
from benchmarks.team import Setup
from benchmarks.workloads import WORKLOADS

IN_A_FOLDER = {
    "stall": stall,
    "first": first_save,
    "modes": modes,
    "python": from_python,
    "gpu": gpu,
    "formats": formats,
    "s3": bucket,
}
# These choose their workloads themselves.
OF_THEIR_OWN = {"growth": growth, "incremental": incremental, "stats": stats, "tier": tier}
ON_EACH_WORKLOAD = ("tmpfs", "transfers", *IN_A_FOLDER)
NAMES = (
    *WORKLOADS,
    *ON_EACH_WORKLOAD,
    "replicated",
    "memory",
    "convert",
    "plan",
    "runs",
    *OF_THEIR_OWN,
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("names", nargs="*", choices=(*NAMES, "frameworks"))
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--output", type=Path, help="also write the JSON to this file")
    parser.add_argument("--chart", type=Path, help="draw dense, many and tmpfs: FILE.svg or .png")
    parser.add_argument("--ranks", type=positive, help="default: 2, or 1024 for plan")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", help="cuda takes a GPU for each rank"
    )
    parser.add_argument("--workload", choices=WORKLOADS, help=f"for {', '.join(ON_EACH_WORKLOAD)}")
    parser.add_argument("--tensors", type=positive, default=1024, help="for plan (default: 1024)")
    parser.add_argument("--layout", choices=planning.LAYOUTS, help="for plan (default: all)")
    parser.add_argument(
        "--repeats", type=positive, default=7, help="runs for each median (default: 7)"
    )
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(__file__).parent.parent / "build",
        help="where to write, which picks the device (default: build/)",
    )
    arguments = parser.parse_args()
    if "gpu" in arguments.names and arguments.device != "cuda":
        parser.error("gpu needs --device cuda")
    arguments.names = arguments.names or [
        name for name in NAMES if name != "gpu" or arguments.device == "cuda"
    ]
    if arguments.chart and not {"tmpfs", *WORKLOADS} & {*arguments.names}:
        parser.error("--chart needs dense, many or tmpfs")
    if arguments.device == "cuda":
        import torch

        if torch.cuda.device_count() < (arguments.ranks or 2):
            parser.error(f"each rank needs a GPU, and PyTorch sees {torch.cuda.device_count()}")
    return arguments


def run_workloads(
    name: str, arguments: argparse.Namespace, setup: Setup, folder: Path
) -> tuple[dict[str, Any], list[str]]:
    results = {}
    lines = []
    for workload in [arguments.workload] if arguments.workload else WORKLOADS:
        shapes = WORKLOADS[workload]()
        if name == "transfers":
            results[workload] = transfers.measure(shapes, setup, arguments.repeats)
            lines += [f"-- {workload}", *transfers.describe(results[workload])]
        elif name == "tmpfs":
            results[workload] = speed.measure(
                shapes, setup, arguments.repeats, folder, speed.IN_MEMORY
            )
            lines += [f"-- {workload}", *speed.describe(results[workload])]
        else:
            benchmark = IN_A_FOLDER[name]
            results[workload] = benchmark.measure(shapes, setup, arguments.repeats, folder)
            lines += [f"-- {workload}", *benchmark.describe(results[workload])]
    return results, lines


def run(name: str, arguments: argparse.Namespace, folder: Path) -> tuple[dict[str, Any], list[str]]:
    if name == "plan":
        ranks = arguments.ranks or 1024
        result = planning.measure(
            arguments.layout, ranks, arguments.tensors, arguments.repeats, folder
        )
        return result, planning.describe(result)
    if name == "runs":
        result = runs.measure(arguments.repeats, folder)
        return result, runs.describe(result)
    if name == "convert":
        result = conversion.measure(folder)
        return result, conversion.describe(result)
    setup = Setup(arguments.ranks or 2, arguments.device)
    if name in ON_EACH_WORKLOAD:
        return run_workloads(name, arguments, setup, folder)
    if name == "replicated":
        result = replicated.measure(WORKLOADS["dense"](), setup, arguments.repeats, folder)
        return result, replicated.describe(result)
    if name == "frameworks":
        result = frameworks.measure(setup, arguments.repeats, folder)
        return result, frameworks.describe(result)
    if name == "memory":
        result = memory.measure(setup, folder)
        return result, memory.describe(result)
    if name in OF_THEIR_OWN:
        result = OF_THEIR_OWN[name].measure(setup, arguments.repeats, folder)
        return result, OF_THEIR_OWN[name].describe(result)
    result = speed.measure(WORKLOADS[name](), setup, arguments.repeats, folder)
    return result, speed.describe(result)


def main() -> None:
    arguments = parse_arguments()
    results = {}
    for name in arguments.names:
        print(f"running {name}", file=sys.stderr)
        parent = "/dev/shm" if name == "tmpfs" else arguments.folder
        with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as scratch:
            results[name], lines = run(name, arguments, Path(scratch).resolve() / "checkpoint")
        if not arguments.json:
            print(f"== {name}", *lines, sep="\n", flush=True)
    text = json.dumps(results[name] if len(results) == 1 else results, indent=2)
    if arguments.json:
        print(text)
    if arguments.output:
        arguments.output.write_text(text + "\n")
    if arguments.chart:
        chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()

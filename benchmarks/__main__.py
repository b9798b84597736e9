"""Runs benchmarks: dense, many (speed), memory, plan. With no name, runs them all."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import memory, planning, speed
from benchmarks.workloads import WORKLOADS

NAMES = (*WORKLOADS, "memory", "plan")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("name", nargs="?", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--ranks", type=positive, help="default: 2, or 1024 for plan")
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
    return parser.parse_args()


def run(name: str, arguments: argparse.Namespace, folder: Path) -> tuple[dict[str, Any], list[str]]:
    if name == "plan":
        ranks = arguments.ranks or 1024
        result = planning.measure(
            arguments.layout, ranks, arguments.tensors, arguments.repeats, folder
        )
        return result, planning.describe(result)
    if name == "memory":
        result = memory.measure(arguments.ranks or 2, folder)
        return result, memory.describe(result)
    result = speed.measure(WORKLOADS[name](), arguments.ranks or 2, arguments.repeats, folder)
    return result, speed.describe(result)


def main() -> None:
    arguments = parse_arguments()
    results = {}
    for name in [arguments.name] if arguments.name else NAMES:
        print(f"running {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.folder) as scratch:
            results[name], lines = run(name, arguments, Path(scratch).resolve() / "checkpoint")
        if not arguments.json:
            print(f"== {name}", *lines, sep="\n", flush=True)
    if arguments.json:
        print(json.dumps(results[arguments.name] if arguments.name else results, indent=2))


if __name__ == "__main__":
    main()

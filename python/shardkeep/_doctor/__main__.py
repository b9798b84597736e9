"""The doctor's arguments, output and exit status. The `shardkeep` command runs this module."""

import argparse
import importlib
import os
import re
import sys
from typing import TextIO

from shardkeep._doctor.launch import find_launch
from shardkeep._doctor.report import Report


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+)(?:([KMG])(?:I?B)?)?", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 2G")
    return int(match[1]) << 10 * " KMG".index(match[2] or " ")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="shardkeep doctor",
        description="Check that Shardkeep is right and fast here. Run it alone, or under torchrun "
        "or mpirun. It removes what it writes, and exits with status 1 if a check fails.",
    )
    parser.add_argument("path", metavar="PATH", help="the folder or URL that you will save to")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument(
        "--size",
        type=_bytes,
        help="the bytes on each rank for measuring speeds, such as 2G. 0 skips the speeds "
        "(default: what takes about half a second to save)",
    )
    arguments = parser.parse_args()
    if not arguments.path:
        parser.error("PATH is empty")
    if re.match(r"[^/]*://[^/]*:[^/]*@|https?://.*\?", arguments.path):
        parser.error("a URL with a password or a query would show it in the report")
    return arguments


def _take_stdout() -> TextIO:
    """Keeps stdout for the report. What gloo and NCCL print there goes to stderr from now on."""
    kept = open(os.dup(1), "w", errors="backslashreplace")  # noqa: SIM115
    os.dup2(2, 1)
    return kept


def main() -> int:
    arguments, launch = _arguments(), find_launch()
    with _take_stdout() as stdout:
        report = Report(arguments.path, launch, stdout, arguments.json)
        report.progress("importing torch")
        try:
            importlib.import_module("torch")
        except (ImportError, OSError) as error:
            advice = f"Install torch 2.5 or later: {sys.executable} -m pip install torch"
            report.add("torch", "failed", f"torch cannot be imported: {error}", advice)
            report.show()
        else:
            from shardkeep._doctor.examination import examine

            examine(report, launch, arguments.size)
    return 0 if report.ok else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("shardkeep doctor: interrupted")

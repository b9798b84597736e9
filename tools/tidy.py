"""Runs clang-tidy on the project's own sources, or on those whose paths have one of the words.

Usage: tidy.py BUILD_FOLDER [WORD...]
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def units(build: Path, words: list[str]) -> list[Path]:
    """Returns the translation units, largest first. In a unity build, one has several sources."""
    commands = json.loads((build / "compile_commands.json").read_text())
    paths = {Path(command["file"]) for command in commands}
    names = {
        path: re.findall(r'#include "(.+)"', path.read_text()) if "Unity" in path.parts else [path]
        for path in paths
        if not path.name.endswith(".pb.cc")
    }
    chosen = (path for path in names if not words or any(w in str(names[path]) for w in words))
    return sorted(chosen, key=lambda path: (-len(names[path]), path))


def is_clean(build: Path, source: Path) -> bool:
    # GCC is the judge of compiler warnings, and searches the environment's headers unasked.
    flags = ["--extra-arg=-w", f"--extra-arg=-isystem{sys.prefix}/include"]
    command = ["clang-tidy", "--quiet", *flags, "-p", str(build), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main(build: Path, words: list[str]) -> int:
    paths = units(build, words)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(lambda path: is_clean(build, path), paths))
    print(f"clang-tidy: {clean} of {len(paths)} units are clean")
    return 0 if paths and clean == len(paths) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))

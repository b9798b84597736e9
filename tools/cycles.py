"""Fails if C++ folders include each other in a circle, or Python modules or packages import so.

`./dev lint` runs it in the repository's root.
"""

import json
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Graph = dict[Path, set[Path]]

LIBRARY = ["base", "planner", "storage", "dcp"]
PACKAGE = Path("python/shardkeep")
# This header gathers the public headers of all folders for users, and so stands above them all.
UMBRELLA_HEADER = Path("dcp/shardkeep.h")


def includes() -> Graph:
    sources = (
        path for top in LIBRARY for path in Path(top).rglob("*") if path.suffix in (".h", ".cc")
    )
    return {
        path: set(map(Path, re.findall(r'#include "shardkeep/(.+)"', path.read_text())))
        for path in sources
    }


def imports() -> Graph:
    """Counts imports inside functions and under TYPE_CHECKING too."""
    graph = json.loads(subprocess.check_output(["ruff", "analyze", "graph", "--quiet", PACKAGE]))
    return {Path(module): set(map(Path, used)) for module, used in graph.items()}


def folder_of(path: Path) -> Path:
    """A top-level module stands for itself, since some use the sub-packages and some serve them."""
    return path if path.parent == PACKAGE else path.parent


def between_folders(files: Graph) -> Graph:
    folders: Graph = {}
    for path, used in files.items():
        if path != UMBRELLA_HEADER:
            own = folder_of(path)
            folders.setdefault(own, set()).update({*map(folder_of, used)} - {own})
    return folders


def main() -> int:
    for graph in between_folders(includes()), imports(), between_folders(imports()):
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            print("A cycle of dependencies:", " uses ".join(map(str, reversed(error.args[1]))))
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

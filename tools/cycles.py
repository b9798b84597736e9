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
# These two gather the public names from all folders for users, and so stand above the folders.
FRONT_DOORS = {Path("dcp/shardkeep.h"), PACKAGE / "__init__.py"}


def includes() -> Graph:
    sources = (path for top in LIBRARY for path in Path(top).rglob("*") if path.suffix in (".h", ".cc"))
    return {
        path: set(map(Path, re.findall(r'#include "shardkeep/(.+)"', path.read_text())))
        for path in sources
    }


def imports() -> Graph:
    """Counts imports inside functions and under TYPE_CHECKING too."""
    graph = json.loads(subprocess.check_output(["ruff", "analyze", "graph", "--quiet", PACKAGE]))
    return {Path(module): set(map(Path, used)) for module, used in graph.items()}


def between_folders(files: Graph) -> Graph:
    folders: Graph = {}
    for path, used in files.items():
        if path not in FRONT_DOORS:
            folders.setdefault(path.parent, set()).update(
                other.parent for other in used if other.parent != path.parent
            )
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

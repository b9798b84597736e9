#!python
"""The `shardkeep` command of a wheel: starts the program that is installed inside the package.

The program cannot lie in bin/ itself, where it would not find the libraries that the wheel brings.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than all else.
import os
import sys
from importlib.machinery import PathFinder

package = PathFinder.find_spec("shardkeep")
if package is None or package.origin is None:
    print(f"shardkeep: {sys.executable} cannot find the package shardkeep", file=sys.stderr)
    sys.exit(2)
program = os.path.join(os.path.dirname(package.origin), "bin", "shardkeep")
# Python ignores this signal, and the program would inherit that.
_signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
os.environ["SHARDKEEP_PYTHON"] = sys.executable
try:
    os.execv(program, sys.argv)
except OSError as error:
    print(f"shardkeep: cannot run {program}: {error.strerror}. Check PYTHONPATH", file=sys.stderr)
    sys.exit(2)

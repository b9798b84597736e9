#!python
"""The `shardkeep` command of a wheel: starts the program that is installed inside the package.

The program cannot lie in bin/ itself, where it would not find the libraries that the wheel brings.
"""

import os
import sys
from importlib.machinery import PathFinder

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than all else.

package = PathFinder.find_spec("shardkeep")
if package is None or package.origin is None:
    sys.exit(f"shardkeep: {sys.executable} cannot find the package shardkeep")
# Python ignores this signal, and the program would inherit that.
_signal.signal(_signal.SIGPIPE, _signal.SIG_DFL)
os.environ["SHARDKEEP_PYTHON"] = sys.executable
os.execv(os.path.join(os.path.dirname(package.origin), "bin", "shardkeep"), sys.argv)

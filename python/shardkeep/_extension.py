"""Imports torch if it is installed, and then the C++ extension as `core`.

Every module that calls the engine takes `core` from here. The modules that `_tools` uses must work
without torch, so they import and use torch only if `HAS_TORCH`.
"""

import atexit
import threading
from importlib import import_module
from typing import TYPE_CHECKING

_REBUILD = "pip install --no-cache-dir --force-reinstall --no-deps SOURCE"

try:
    _build = import_module("shardkeep._build")
except ModuleNotFoundError:
    raise ImportError(f"This is Shardkeep's source, not its package. Run: {_REBUILD}") from None

VERSION: str = _build.VERSION

try:
    # Ask for a part of torch, since an empty folder that an uninstall left would pass for torch.
    import_module("torch.nn")
    HAS_TORCH = True
except ModuleNotFoundError as error:
    if error.name not in ("torch", "torch.nn"):
        raise
    HAS_TORCH = False

if TYPE_CHECKING:
    import shardkeep._core as core
else:
    try:
        core = import_module("shardkeep._core")
    except ImportError as error:
        raise ImportError(
            f"Shardkeep cannot load a library that it was built with: {error}. Install Protocol "
            "Buffers and Abseil as they were on the machine that built it (on Debian: apt install "
            f"libprotobuf-dev libabsl-dev), or build it here: {_REBUILD}"
        ) from error

__all__ = ["HAS_TORCH", "VERSION", "core"]

# A background save may call into Python, so it must end before the interpreter does. A process that
# multiprocessing has forked skips atexit's handlers and runs only threading's.
atexit.register(core.await_all_saves)
threading._register_atexit(core.await_all_saves)  # type: ignore[attr-defined]

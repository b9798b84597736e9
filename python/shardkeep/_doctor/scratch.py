"""The doctor's own folder under PATH, which `examine` makes and removes on rank 0.

As a program, this file is the janitor, which removes the folder if rank 0 is killed: mpirun leaves
its ranks only a quarter of a second after Ctrl-C. So this file imports neither torch nor Shardkeep.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


def is_url(path: str) -> bool:
    return "://" in path


def _file_system(url: str) -> Any:
    try:
        import fsspec

        return fsspec.core.url_to_fs(url)[0]
    except ImportError as error:
        message = f"the doctor needs fsspec and its driver to remove what it writes: {error}"
        raise ImportError(message) from error


def remove(path: str) -> None:
    """Removes a folder and all that is in it, if it exists."""
    if is_url(path):
        store = _file_system(path)
        store.invalidate_cache()
        if store.exists(path):
            store.rm(path, recursive=True)
    elif os.path.exists(path):
        shutil.rmtree(path)


def _remove_with_parents(folder: str, parents: list[str]) -> None:
    remove(folder)
    for parent in reversed(parents):
        # A parent stays if someone else has put something there.
        with contextlib.suppress(OSError):
            if not is_url(parent):
                os.rmdir(parent)
            elif (store := _file_system(parent)).exists(parent) and not store.ls(parent):
                store.rmdir(parent)


class Scratch:
    def __init__(self, path: str, name: str) -> None:
        self._path = path.removeprefix("file://")
        self.folder = os.path.join(self._path, name)
        self._made_parents: list[str] = []
        self._janitor: subprocess.Popen[bytes] | None = None

    @property
    def is_made(self) -> bool:
        return bool(self._janitor or self._made_parents)

    def make(self) -> None:
        if not is_url(self._path):
            path = Path(self._path).absolute()
            for parent in *reversed(path.parents), path:
                if not os.path.lexists(parent):
                    parent.mkdir()
                    self._made_parents.append(str(parent))
            os.mkdir(self.folder)
        elif not _file_system(self._path).exists(self._path):
            self._made_parents.append(self._path)
        self._janitor = subprocess.Popen(
            [sys.executable, __file__, self.folder, *self._made_parents],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def remove(self) -> None:
        try:
            _remove_with_parents(self.folder, self._made_parents)
        finally:
            if self._janitor:
                self._janitor.kill()
                self._janitor.communicate()


if __name__ == "__main__":
    sys.stdin.read()  # The pipe closes when rank 0 dies.
    for _ in range(5):  # The other ranks may go on writing for a moment.
        with contextlib.suppress(OSError):
            _remove_with_parents(sys.argv[1], sys.argv[2:])
        time.sleep(0.5)

"""Plain system calls on files, without Shardkeep. `storage.py` probes and `speed.py` times them."""

import contextlib
import ctypes
import functools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CHUNK = 4 << 20
_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_FDCWD = -100
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2


def rename(source: Path, target: Path, flags: int) -> None:
    if _LIBC.renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@functools.cache
def _buffer(thread: int) -> memoryview:
    """An aligned buffer of noise, so that a disk that compresses gains nothing."""
    memory = mmap.mmap(-1, _CHUNK, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(_CHUNK))
    return memoryview(memory)


def transfer(path: str, size: int, *, write: bool, direct: bool, threads: int) -> None:
    """Writes a file durably, or reads it. `size` is a multiple of 4096."""

    def work(thread: int) -> None:
        for at in range(thread * _CHUNK, size, threads * _CHUNK):
            chunk = _buffer(thread)[: size - at]
            if (os.pwritev if write else os.preadv)(file, [chunk], at) != len(chunk):
                raise OSError(f"a short transfer in {path}")

    flags = os.O_WRONLY | os.O_CREAT if write else os.O_RDONLY
    file = os.open(path, flags | (os.O_DIRECT if direct else 0), 0o666)
    try:
        if write:  # Where fallocate is not supported, posix_fallocate would write zeros.
            _LIBC.fallocate(file, 0, ctypes.c_int64(0), ctypes.c_int64(size))
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(work, range(threads)))
        if write:
            os.fsync(file)
    finally:
        os.close(file)


def evict(folder: str) -> None:
    """Drops a folder's files, which must have been synced, from this host's page cache."""
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

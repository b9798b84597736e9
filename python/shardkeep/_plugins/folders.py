"""Finds, writes, renames and removes what a framework keeps around its checkpoints.

A framework finds its checkpoints by name. So a new checkpoint is written as a *draft*, under a name
that no framework looks for, and gets its real name when it is whole.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Name = str | os.PathLike[str]
INDEX = "index.pb"
_DRAFT = ".shardkeep-{}.unfinished"
# A save that makes no progress for half as long has failed by its own timeout.
_ABANDONED_SECONDS = 3600
_NATIVE_FILE = re.compile(r"index\.pb|[0-9a-f]{16}(-\d+-\d+\.shard|\.pending|\.discarded|\.link)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def is_url(path: Name) -> bool:
    return "://" in os.fspath(path)


def is_native(path: Name) -> bool:
    """Whether a local path is a committed checkpoint in Shardkeep's format."""
    return Path(path, INDEX).exists()


def others_in(folder: Path) -> list[str]:
    """The names in a folder that are no files of Shardkeep's."""
    return [name for name in os.listdir(folder) if not _NATIVE_FILE.fullmatch(name)]


def draft_of(path: Path) -> Path:
    return path.with_name(_DRAFT.format(hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]))


def remove(path: Path) -> None:
    """Removes a file, a link or a folder, if there is one. A folder is first made nameless."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    nameless = draft_of(path.with_name(f"{path.name} removed"))
    shutil.rmtree(nameless, ignore_errors=True)
    shutil.rmtree(path.rename(nameless), ignore_errors=True)


def fresh_draft_of(path: Path) -> Path:
    """The draft's path, cleared of what a killed job has left there."""
    remove(draft := draft_of(path))
    return draft


def remove_abandoned_drafts(folder: Path) -> None:
    """Removes the drafts of killed jobs, and spares those of other jobs that share the folder."""
    for draft in folder.glob(_DRAFT.format("*")):
        with contextlib.suppress(FileNotFoundError):
            changed = max(entry.lstat().st_mtime for entry in (draft, *draft.glob("*")))
            if time.time() - changed > _ABANDONED_SECONDS:
                remove(draft)


def remove_native_files(folder: Path) -> None:
    """Removes a checkpoint that the framework's own files have replaced, and would hide them."""
    for file in (folder / INDEX, *folder.glob("*.shard")):
        file.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder.
        if error.errno != errno.EINVAL or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes each file durably and in one step, in the order given."""
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft = draft_of(folder / name)
        draft.write_bytes(contents)
        sync(draft)
        draft.replace(folder / name)
    sync(folder)


def _share(source: Name, target: Name) -> None:
    try:
        os.link(source, target)
    except OSError:
        sync(Path(shutil.copy2(source, target)))


def share_files(source: Path, target: Path, takes: Callable[[str], object]) -> None:
    """Gives `target` the entries of `source` that it lacks and takes, by hard link if possible."""

    def left_out(folder: str, names: list[str]) -> list[str]:
        if Path(folder) != source:
            return []
        return [name for name in names if not takes(name) or os.path.lexists(target / name)]

    shutil.copytree(source, target, True, left_out, _share, dirs_exist_ok=True)
    os.utime(target)


def publish(draft: Path, path: Path) -> None:
    """Gives a draft its real name, and removes what had that name."""
    if not draft.is_symlink():
        sync(draft)
    exchange = ctypes.CDLL(None).renameat2
    if exchange(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(path), _RENAME_EXCHANGE) == 0:
        sync(path.parent)
        remove(draft)
        return
    # Either the name is free, or the file system cannot exchange names, as NFS cannot. Between the
    # two renames, Lightning still finds the old `last.ckpt` under this name.
    aside = path.with_name(f"{path.stem}-replaced{path.suffix}")
    if os.path.lexists(path):
        remove(aside)
        path.rename(aside)
    draft.rename(path)
    sync(path.parent)
    remove(aside)

"""Finds, writes, renames and removes what a framework keeps around its checkpoints.

A framework finds its checkpoints by name. So a new checkpoint is written as a *draft*, under a name
that no framework looks for, and gets its real name when it is whole.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

Name = str | os.PathLike[str]
INDEX = "index.pb"
_DRAFT = ".shardkeep-{}.unfinished"
# A save that makes no progress for half as long has failed by its own timeout.
_ABANDONED_SECONDS = 3600


def is_url(path: Name) -> bool:
    return "://" in os.fspath(path)


def is_native(path: Name) -> bool:
    """Whether a local path is a committed checkpoint in Shardkeep's format."""
    return Path(path, INDEX).exists()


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


def publish(draft: Path, path: Path) -> None:
    """Gives a draft its real name, and removes what had that name."""
    if not draft.is_symlink():
        sync(draft)
    # No rename puts a folder in the place of anything. In between, Lightning still finds the old
    # `last.ckpt` under this name.
    aside = path.with_name(f"{path.stem}-replaced{path.suffix}")
    if os.path.lexists(path):
        remove(aside)
        path.rename(aside)
    draft.rename(path)
    sync(path.parent)
    remove(aside)

"""A plug-in's background saves, and the work that must wait until a save is committed."""

import functools
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import shardkeep as sk
from shardkeep._plugins import folders, job

Chore = Callable[[], object]


class Saves:
    """Runs one save at a time. A *chore* is work that follows the commit, such as a rotation."""

    def __init__(self) -> None:
        self._handle: sk.SaveHandle | None = None
        self._group: Any = sk.ALONE
        self._lock = threading.Lock()
        # None unless this rank's last save is still uncommitted.
        self._chores: list[Chore] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Frameworks pickle their objects for the ranks that they spawn."""
        return Saves, ()

    def start(
        self,
        state: Any,
        path: folders.Name,
        group: Any,
        files: Mapping[str, bytes] | None = None,
        spare: Callable[[str], object] | None = None,
    ) -> None:
        """Starts a save. Unless `path` is a folder already, nothing has that name until the commit.

        Args:
            files: Files to go beside the checkpoint. Only those of the group's rank 0 count.
            spare: Makes the save replace a folder at `path`, and not write into it. The function
                says by their names which of the old folder's entries the new one gets too.
        """
        self.wait()
        if folders.is_url(path):
            self._start(state, str(path), group, lambda: None)
            return
        target = Path(path).absolute()
        in_place = spare is None and target.is_dir()
        folder = target if in_place else folders.draft_of(target)

        def finish() -> None:
            if files:
                folders.write_files(folder, files)
            if spare is not None and target.is_dir():
                others = folders.others_in(target)
                folders.share_files(target, folder, lambda name: name in others and spare(name))
            if not in_place:
                folders.publish(folder, target)
            folders.remove_abandoned_drafts(target.parent)

        self._start(state, folder, group, finish)

    def _start(self, state: Any, folder: folders.Name, group: Any, finish: Chore) -> None:
        self._group, self._chores = group, [finish]
        # Pickling runs no foreign code. Only a load needs the user's consent.
        self._handle = sk.async_save(
            state,
            folder,
            overwrite=True,
            group=group,
            allow_pickle=True,
            by_position=True,
            on_committed=self._do_chores,
        )

    def _do_chores(self) -> None:
        while True:
            with self._lock:
                if not self._chores:
                    self._chores = None
                    return
                chore = self._chores.pop(0)
            chore()

    def after_commit(self, chore: Chore) -> None:
        """On rank 0, runs `chore` once the last save is committed, and never if that save fails."""
        with self._lock:
            if self._chores is not None:
                self._chores.append(chore)
                return
        chore()

    def wait(self) -> None:
        """Waits for this rank's save and its chores, and raises their failure."""
        handle = self._handle
        try:
            if handle is not None:
                handle.result()
        finally:
            # A signal may have ended the wait, and the save then goes on.
            if handle is None or handle.done():
                self._handle = self._chores = None

    def close(self) -> None:
        """Waits as `wait` does, and frees the copy of the state."""
        self.wait()
        sk.finish_saves(group=self._group)
        self._group = sk.ALONE


class HasSaves:
    """A base class for the plug-ins that run their own saves. It comes before the stock class."""

    @functools.cached_property
    def _saves(self) -> Saves:
        return Saves()

    @property
    def _ranks(self) -> job.Ranks:
        raise NotImplementedError

    def wait_for_checkpoint(self) -> None:
        """Waits until the last checkpoint is on the disk. Every rank must make the call."""
        self._ranks.on_each(self._saves.wait)

"""A plug-in's saves into the local tier, between those that the framework makes itself.

They form a run of their own, in a folder beside the framework's checkpoints. A file `after-N`
beside that run says that its saves follow the framework's checkpoint of step N. The file holds that
checkpoint's *stamp*. The saves count only while that very checkpoint is the framework's newest, so
deleting or replacing it rolls them back.
"""

import contextlib
import os
import shutil
import threading
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs

import shardkeep as sk
from shardkeep._plugins import folders, job
from shardkeep._plugins.switches import allows_pickle, local_tier_settings

# `rm -r *` removes this name too, and the Trainer does not push it to a hub.
_FOLDER = "_shardkeep-local"
_AFTER = "after-"
_FILES = "plugin_files"
# A finished checkpoint of Shardkeep, torchtitan or the Trainer has one of these files.
_LAST_WRITTEN = folders.INDEX, ".metadata", "trainer_state.json"
# The framework's own saves are the durable ones.
_NEVER = 1 << 62


class Tier:
    """Every rank must make each call. Without the variable SHARDKEEP_LOCAL, they do nothing.

    `newest` is called on rank 0, and returns the step of the framework's newest finished
    checkpoint, or 0. `path_of` returns where the framework keeps the checkpoint of a step.
    """

    def __init__(
        self,
        folder: folders.Name,
        ranks: job.Ranks,
        newest: Callable[[], int],
        path_of: Callable[[int], folders.Name],
    ) -> None:
        self._folder = os.path.join(folder, _FOLDER)
        self._root = os.path.join(self._folder, "run")
        self._ranks, self._newest, self._path_of = ranks, newest, path_of
        self._settings = local_tier_settings()
        # Tells this job's saves from another job's saves of the same steps.
        self._tag = ""
        self._run: sk.Checkpointer | None = None
        self._last_step: int | None = None
        # On rank 0, whether the tier's newest checkpoint is this job's.
        self._has_saved = False
        self._lock = threading.Lock()

    @property
    def is_on(self) -> bool:
        return self._settings is not None

    def _opened(self) -> sk.Checkpointer:
        if self._run is None:
            assert self._settings is not None
            self._tag = self._ranks.on_first(lambda: uuid.uuid4().hex)
            self._run = sk.Checkpointer(
                self._root,
                local=self._settings.folder,
                mirrors=self._settings.mirrors,
                durable_every=_NEVER,
                keep_last=1,
                # The framework decides where a job begins.
                start_over=True,
                allow_pickle=True,
                quiet=True,
                group=self._ranks.group,
            )
        return self._run

    def is_due(self, step: int) -> bool:
        """Whether to save `step`. It is due only once."""
        last, self._last_step = self._last_step, step
        return self._settings is not None and step != last and step % self._settings.every == 0

    def _stamp(self, step: int) -> bytes:
        """When the framework's checkpoint of `step` was written. Empty if there is none."""
        store, folder = url_to_fs(os.fspath(self._path_of(step)))
        for name in _LAST_WRITTEN:
            with contextlib.suppress(FileNotFoundError):
                return str(store.modified(f"{folder}/{name}")).encode()
        return b""

    def _followed(self) -> list[str]:
        store, folder = url_to_fs(self._folder)
        names = store.ls(folder, detail=False, refresh=True) if store.exists(folder) else []
        return [name for name in map(os.path.basename, names) if name.startswith(_AFTER)]

    def _follows_newest(self) -> bool:
        newest, followed = self._newest(), self._followed()
        store, folder = url_to_fs(self._folder)
        name = f"{_AFTER}{newest}"
        if name in followed and store.cat_file(f"{folder}/{name}") == self._stamp(newest):
            return True
        if followed:
            message = "the local tier is not used: its steps do not follow the newest checkpoint"
            warnings.warn(message, sk.CheckpointWarning, 1)
        return False

    def follow_newest(self) -> None:
        """Call when a checkpoint of the framework is finished. Any rank and thread may, alone."""
        with self._lock:
            if not self._has_saved:
                return
            store, folder = url_to_fs(self._folder)
            try:
                newest = self._newest()
                store.pipe_file(f"{folder}/{_AFTER}{newest}", self._stamp(newest))
                for name in set(self._followed()) - {f"{_AFTER}{newest}"}:
                    store.rm_file(f"{folder}/{name}")
            except OSError as error:
                warnings.warn(f"a resume may miss the local tier: {error}", sk.CheckpointWarning, 1)

    def save(self, state: Any, step: int, files: Mapping[str, bytes] | None = None) -> None:
        """Starts a save. Rank 0's `files` are for `recover` to put beside the checkpoint."""
        extra = {_FILES: list(files.items())} if files and self._ranks.is_first else {}
        handle = self._opened().save({**state, **extra}, step, tag=self._tag)
        if self._ranks.is_first and not self._has_saved:
            # Until this save is committed, the tier's newest is an earlier job's.
            handle.result()
            self._has_saved = True
            self.follow_newest()

    def resume(self, state: Any, **options: Any) -> sk.Label:
        """Loads the tier's newest checkpoint into `state`. Its step is 0 if there is none."""
        if not self.is_on or not self._ranks.on_first(self._follows_newest):
            return sk.Label(step=0, epoch=None, tag="", metrics={})
        return self._opened().resume(state, allow_pickle=allows_pickle(), **options)

    def recover(self, after: int, more_files: Callable[[], dict[str, bytes]]) -> Path | None:
        """Makes an ordinary checkpoint of the tier's newest one, if that is of a step `after`.

        Returns its path, or None. `more_files` is called on rank 0.
        """
        state: dict[str, Any] = {_FILES: None}
        resumed = self.resume(state, parts=[_FILES])
        if resumed.step <= after:
            return None
        self._opened().close()
        self._run = None
        path = Path(self._path_of(resumed.step))

        def publish() -> None:
            copies = [
                info.name
                for info in sk.list_checkpoints(self._root)
                if (info.step, info.tag, info.condition) == (resumed.step, resumed.tag, "committed")
            ]
            if not copies:
                raise sk.ExistsError(
                    f"step {resumed.step} cannot be taken from the local tier, because another job "
                    f"is still training in {os.path.dirname(self._folder)!r}"
                )
            folder = Path(self._root, copies[-1])
            folders.write_files(folder, more_files() | dict(state[_FILES]))
            folders.publish(folder, path)
            shutil.rmtree(self._folder)

        self._ranks.on_first(publish)
        return path

    def leave(self) -> None:
        """Ends a training that is not complete, and leaves its saves to the next one.

        This rank may make the call alone.
        """
        run, self._run = self._run, None
        if run is not None:
            run._close(after_error=True)

    def finish(self) -> None:
        """Ends a training that is complete, and removes all that the tier has saved."""
        if self._run is None:
            return
        with self._lock:
            self._has_saved = False
        self._run.close()
        self._run = None
        if not folders.is_url(self._root):
            self._ranks.on_first(lambda: shutil.rmtree(self._folder, ignore_errors=True))

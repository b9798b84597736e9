"""A plug-in's saves into the local tier, between those that the framework makes itself.

They form a run of their own, in a folder beside the framework's checkpoints. An empty file
`after-N` beside that run says that its saves follow the framework's checkpoint of step N. The saves
count only while that checkpoint is the framework's newest, so deleting checkpoints rolls them back.
"""

import os
import shutil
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
# The framework's own saves are the durable ones.
_NEVER = 1 << 62


class Tier:
    """Every rank must make each call. Without the variable SHARDKEEP_LOCAL, they do nothing.

    `newest` and `is_saving` are called on rank 0. They return the step of the framework's newest
    finished checkpoint, or 0, and whether the framework's last save is still under way.
    """

    def __init__(
        self,
        folder: folders.Name,
        ranks: job.Ranks,
        newest: Callable[[], int],
        is_saving: Callable[[], bool],
    ) -> None:
        self._folder = os.path.join(folder, _FOLDER)
        self._root = os.path.join(self._folder, "run")
        self._ranks, self._newest, self._is_saving = ranks, newest, is_saving
        self._settings = local_tier_settings()
        self._run: sk.Checkpointer | None = None
        self._last_step: int | None = None
        # The step of the framework's last save, and what the files `after-N` were last written for.
        self._coming = 0
        self._noted: tuple[int, bool] | None = None

    @property
    def is_on(self) -> bool:
        return self._settings is not None

    def _opened(self) -> sk.Checkpointer:
        if self._run is None:
            assert self._settings is not None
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

    def expect(self, step: int) -> None:
        """Notes that the framework is saving `step` itself."""
        self._coming = step

    def _followed(self) -> set[str]:
        store, folder = url_to_fs(self._folder)
        names = store.ls(folder, detail=False, refresh=True) if store.exists(folder) else []
        return {name for name in map(os.path.basename, names) if name.startswith(_AFTER)}

    def _note_followed(self) -> None:
        """While the framework saves, a crash may leave either of two checkpoints as its newest."""
        now = self._coming, self._is_saving()
        if now == self._noted:
            return
        newest = self._newest()
        wanted = {f"{_AFTER}{n}" for n in (newest, max(newest, self._coming if now[1] else 0))}
        store, folder = url_to_fs(self._folder)
        try:
            for name in self._followed() ^ wanted:
                (store.touch if name in wanted else store.rm_file)(f"{folder}/{name}")
            self._noted = now
        except OSError as error:
            warnings.warn(f"a resume may miss the local tier: {error}", sk.CheckpointWarning, 1)

    def save(self, state: Any, step: int, files: Mapping[str, bytes] | None = None) -> None:
        """Starts a save. Rank 0's `files` are for `recover` to put beside the checkpoint."""
        extra = {_FILES: list(files.items())} if files and self._ranks.is_first else {}
        handle = self._opened().save({**state, **extra}, step)
        if self._ranks.is_first:
            if self._noted is None:
                # Until this save is committed, the tier's newest is an earlier job's.
                handle.result()
            self._note_followed()

    def resume(self, state: Any, **options: Any) -> int:
        """Loads the tier's newest checkpoint into `state`. Returns its step, or 0 for none."""
        if not self.is_on or not self._ranks.on_first(
            lambda: f"{_AFTER}{self._newest()}" in self._followed()
        ):
            return 0
        return self._opened().resume(state, allow_pickle=allows_pickle(), **options).step

    def recover(
        self, after: int, path_of: Callable[[int], Path], more_files: Callable[[], dict[str, bytes]]
    ) -> Path | None:
        """Makes an ordinary checkpoint of the tier's newest one, if that is of a step `after`.

        Returns its path, which is `path_of` its step, or None. `more_files` is called on rank 0.
        """
        state: dict[str, Any] = {_FILES: None}
        step = self.resume(state, parts=[_FILES])
        if step <= after:
            return None
        self._opened().close()
        self._run = None

        def publish() -> None:
            folder = Path(self._root, sk.list_checkpoints(self._root)[-1].name)
            folders.write_files(folder, more_files() | dict(state[_FILES]))
            folders.publish(folder, path_of(step))
            shutil.rmtree(self._folder)

        self._ranks.on_first(publish)
        return path_of(step)

    def finish(self) -> None:
        """Ends a training that is complete, and removes all that the tier has saved."""
        if self._run is None:
            return
        self._run.close()
        self._run = None
        if not folders.is_url(self._root):
            self._ranks.on_first(lambda: shutil.rmtree(self._folder, ignore_errors=True))

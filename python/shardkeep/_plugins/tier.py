"""A plug-in's saves into the local tier, between those that the framework makes itself.

They form a run of their own, in a hidden folder beside the framework's checkpoints.
"""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import shardkeep as sk
from shardkeep._plugins import folders, job
from shardkeep._plugins.switches import allows_pickle, local_tier_settings

_RUN = ".shardkeep-local"
_FILES = "plugin_files"
# The framework's own saves are the durable ones.
_NEVER = 1 << 62


class Tier:
    """Every rank must make each call. Without the variable SHARDKEEP_LOCAL, they do nothing."""

    def __init__(self, folder: folders.Name, ranks: job.Ranks) -> None:
        self._root = os.path.join(folder, _RUN)
        self._ranks = ranks
        self._settings = local_tier_settings()
        self._run: sk.Checkpointer | None = None
        self._last_step: int | None = None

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

    def save(self, state: Any, step: int, files: Mapping[str, bytes] | None = None) -> None:
        """Starts a save. Rank 0's `files` are for `recover` to put beside the checkpoint."""
        extra = {_FILES: list(files.items())} if files and self._ranks.is_first else {}
        self._opened().save({**state, **extra}, step)

    def resume(self, state: Any, **options: Any) -> int:
        """Loads the tier's newest checkpoint into `state`. Returns its step, or 0 for none."""
        if not self.is_on:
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
            shutil.rmtree(self._root)

        self._ranks.on_first(publish)
        return path_of(step)

    def finish(self) -> None:
        """Ends a training that is complete, and removes all that the tier has saved."""
        if self._run is None:
            return
        self._run.close()
        self._run = None
        if not folders.is_url(self._root):
            self._ranks.on_first(lambda: shutil.rmtree(self._root, ignore_errors=True))

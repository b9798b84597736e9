"""Makes Lightning's ModelCheckpoint callback work with saves that end later than their call."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

from shardkeep._plugins import folders
from shardkeep._plugins.saves import Saves

_REPLACED = ("_save_checkpoint", "_link_checkpoint", "file_exists")


def _link(source: Path, link: Path) -> None:
    folders.remove(draft := folders.draft_of(link))
    draft.symlink_to(os.path.relpath(source, link.parent))
    folders.publish(draft, link)


def _share(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        folders.sync(Path(shutil.copy2(source, target)))


def _clone(source: Path, copy: Path) -> None:
    folders.remove(draft := folders.draft_of(copy))
    shutil.copytree(source, draft, copy_function=_share)
    os.utime(draft)
    folders.publish(draft, copy)


class Steering:
    """Stands in for three methods of one callback, from `Strategy.setup` to `teardown`."""

    def __init__(self, callback: Any, strategy: Any, saves: Saves, pending: set[str]) -> None:
        """`pending` has the name that a save will take, and is shared with other callbacks."""
        self.callback, self._strategy, self._saves = callback, strategy, saves
        self._pending = pending
        self._stock = {name: getattr(callback, name) for name in _REPLACED}
        # The step, the `last_model_path` and the path of the callback's last save.
        self._last: tuple[int, str, str] | None = None
        for name in _REPLACED:
            setattr(callback, name, getattr(self, name))

    def release(self) -> None:
        for name in _REPLACED:
            delattr(self.callback, name)

    def _later(self, trainer: Any, work: Any, source: str, target: str) -> None:
        paths = Path(source).absolute(), Path(target).absolute()
        if trainer.is_global_zero and paths[0] != paths[1]:
            self._saves.after_commit(functools.partial(work, *paths))

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        callback, last, self._last = self.callback, self._last, None
        uploads = any(getattr(logger, "_log_model", None) == "all" for logger in trainer.loggers)
        # Other programs open these files, or the job is about to end.
        if callback.save_weights_only or uploads or trainer.interrupted:
            self._stock["_save_checkpoint"](trainer, filepath)
        elif last and last[:2] == (trainer.global_step, filepath):
            # `save_last` asks for the checkpoint that was just saved, and must not wait for it.
            self._later(trainer, _clone, last[2], filepath)
            self._strategy._trust(filepath)
            callback._last_checkpoint_saved = filepath
        else:
            with self._strategy.in_background() as is_in_background:
                self._stock["_save_checkpoint"](trainer, filepath)
            self._pending.clear()
            self._pending.add(filepath)
            if is_in_background and not folders.is_url(filepath):
                self._last = trainer.global_step, callback.last_model_path, filepath

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:
        """A link that led nowhere after a crash would make the next job start afresh."""
        self._later(trainer, _link, filepath, linkpath)

    def file_exists(self, filepath: str, trainer: Any) -> bool:
        is_pending = trainer.is_global_zero and filepath in self._pending
        exists = self._stock["file_exists"](filepath, trainer)
        return bool(self._strategy.reduce_boolean_decision(is_pending or exists, all=False))

"""Makes Lightning's ModelCheckpoint callback work with saves that end later than their call."""

import functools
import os
from pathlib import Path
from typing import Any

from shardkeep._plugins import folders
from shardkeep._plugins.saves import Saves

_REPLACED = (
    *("_save_checkpoint", "_save_last_checkpoint", "_link_checkpoint"),
    *("_remove_checkpoint", "file_exists"),
)


def _link(source: Path, link: Path) -> None:
    draft = folders.fresh_draft_of(link)
    draft.symlink_to(os.path.relpath(source, link.parent))
    folders.publish(draft, link)


def _clone(source: Path, copy: Path) -> None:
    draft = folders.fresh_draft_of(copy)
    folders.share_files(source, draft, lambda _: True)
    folders.publish(draft, copy)


def _is_uploaded(callback: Any, loggers: list[Any]) -> bool:
    """Whether a logger uploads checkpoints besides those that are files once `fit` has ended."""
    wishes = [getattr(logger, "_log_model", None) for logger in loggers]
    return "all" in wishes or (any(wishes) and callback.save_top_k not in (0, 1))


class Steering:
    """Stands in for some methods of one callback, from `Strategy.setup` to `teardown`."""

    def __init__(self, callback: Any, strategy: Any, saves: Saves, pending: set[str]) -> None:
        """`pending` has the name that a save will take, and is shared with other callbacks."""
        self.callback, self._strategy, self._saves = callback, strategy, saves
        self._pending = pending
        self._stock = {name: getattr(callback, name) for name in _REPLACED}
        # The step, the `last_model_path` and the path of the callback's last save.
        self._last: tuple[int, str, str] | None = None
        self._removals: list[Any] = []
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
        # Other programs open these files, or the job is about to end.
        if (
            callback.save_weights_only
            or _is_uploaded(callback, trainer.loggers)
            or trainer.interrupted
        ):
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

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        """Lightning asks for a removal before it moves the link, which must never lead nowhere."""
        self._removals.append(
            functools.partial(self._stock["_remove_checkpoint"], trainer, filepath)
        )
        if self.callback.save_last != "link":
            self._removals.pop()()

    def _save_last_checkpoint(self, *arguments: Any) -> None:
        self._stock["_save_last_checkpoint"](*arguments)
        while self._removals:
            self._removals.pop()()

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:
        """A link that led nowhere after a crash would make the next job start afresh."""
        self._later(trainer, _link, filepath, linkpath)

    def file_exists(self, filepath: str, trainer: Any) -> bool:
        is_pending = trainer.is_global_zero and filepath in self._pending
        exists = self._stock["file_exists"](filepath, trainer)
        return bool(self._strategy.reduce_boolean_decision(is_pending or exists, all=False))

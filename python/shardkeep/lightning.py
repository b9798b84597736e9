"""Strategies for Lightning's Trainer, with checkpoints that Shardkeep saves in the background.

from shardkeep.lightning import DDPStrategy
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import strategies as stock
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import shardkeep as sk
from shardkeep._plugins import folders, loads
from shardkeep._plugins.lightning_base import SavesInBackground, as_data
from shardkeep._plugins.model_checkpoint import Steering
from shardkeep._plugins.switches import allows_pickle

__all__ = ["DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"]

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"


def _has_named_optimizers(path: folders.Name) -> bool:
    """Whether a sharded strategy saved the optimizers, so that only live ones can load them."""
    return any(info.path[:3] == (_OPTIMIZERS, 0, "settings") for info in sk.inspect(path))


def _replace_with_file(path: Path, allow_pickle: bool) -> None:
    """Turns a checkpoint into the single file that `load_from_checkpoint` opens."""
    tensors = folders.draft_of(path.with_suffix(".tensors"))
    large = [_WEIGHTS, _OPTIMIZERS] if _has_named_optimizers(path) else []
    checkpoint = loads.read_except(path, large, weights_only=not allow_pickle)
    try:
        if large:
            sk.convert(path, tensors, format="torch", parts=large, overwrite=True, group=sk.ALONE)
            checkpoint |= torch.load(tensors, weights_only=True, mmap=True)
        draft = folders.fresh_draft_of(path)
        with draft.open("wb") as file:
            torch.save(checkpoint, file)
    finally:
        folders.remove(tensors)
    folders.publish(draft, path)


class _Strategy(SavesInBackground, stock.Strategy):  # type: ignore[misc]
    """What the four strategies share."""

    _is_in_background = False
    _steerings: Sequence[Steering] = ()
    # The checkpoints that this process has saved, and so may unpickle.
    _own: frozenset[Path] = frozenset()
    # The checkpoint whose optimizers are yet to be loaded, and the `weights_only` for it.
    _resumed: tuple[Any, bool | None] = (None, None)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[bool]:
        """Within this block, `trainer.save_checkpoint` saves as a ModelCheckpoint does.

        Yields False if the save is left to the stock class after all.
        """
        before, self._is_in_background = self._is_in_background, not self._leaves_saves_to_stock()
        try:
            yield self._is_in_background
        finally:
            self._is_in_background = before

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        pending: set[str] = set()
        self._steerings = [
            Steering(callback, self, self._saves, pending)
            for callback in trainer.checkpoint_callbacks
            if isinstance(callback, ModelCheckpoint) and trainer.state.fn == "fit"
        ]

    def teardown(self) -> None:
        steerings, self._steerings = self._steerings, ()
        for steering in steerings:
            steering.release()
        try:
            if steerings and not self.lightning_module.trainer.interrupted:
                self.wait_for_checkpoint()
                self._saves.close()
                self._ranks.on_first(lambda: self._finish([one.callback for one in steerings]))
            self._saves.close()
        finally:
            super().teardown()

    def _finish(self, callbacks: list[Any]) -> None:
        """Gives the best and the last checkpoint the form that the stock class gives them."""
        names = [name for one in callbacks for name in (one.best_model_path, one.last_model_path)]
        for path in (Path(name).resolve() for name in names if name and not folders.is_url(name)):
            if self._stock_writes_files() and folders.is_native(path):
                _replace_with_file(path, path in self._own or allows_pickle(self._resumed[1]))

    def save_checkpoint(self, checkpoint: Any, filepath: Any, storage_options: Any = None) -> None:
        if not self._is_in_background:
            write = functools.partial(super().save_checkpoint, checkpoint)
            self._save_as_stock(filepath, lambda path: write(path, storage_options))
            return
        self.wait_for_checkpoint()
        live = (_WEIGHTS, _OPTIMIZERS)
        state = {key: value for key, value in checkpoint.items() if key in live}
        # As in the stock classes, only rank 0's loops, callbacks and hyperparameters count.
        if self.is_global_zero:
            state = {k: v if k in live else as_data(v) for k, v in checkpoint.items()}
        self._start_save(state, filepath, replaces_link=True)
        self._trust(filepath)

    def _trust(self, path: Any) -> None:
        self._own |= {Path(path).parent.resolve() / Path(path).name}

    def remove_checkpoint(self, filepath: Any) -> None:
        if folders.is_url(filepath) or self._leaves_saves_to_stock():
            remove = functools.partial(super().remove_checkpoint, filepath)
        else:
            remove = functools.partial(folders.remove, Path(filepath).absolute())
        if self.is_global_zero:
            self._saves.after_commit(remove)

    def _load_optimizers(self) -> None:
        path, weights_only = self._resumed
        model = self.model if self._is_sharded else self.lightning_module
        state = {_OPTIMIZERS: [sk.OptimizerState(model, one) for one in self.optimizers]}
        loads.load(state, path, weights_only, group=self._ranks.group)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        path = self._find_native(checkpoint_path)
        self._resumed = (path, weights_only)
        if path is None:
            return super().load_checkpoint(checkpoint_path, weights_only=weights_only)
        if not self._is_sharded:
            unread = {_OPTIMIZERS: ...} if _has_named_optimizers(path) else {}
            return loads.read_except(path, unread, weights_only) | unread
        rest = loads.read_except(path, (_WEIGHTS, _OPTIMIZERS), weights_only)
        strict = self.lightning_module.strict_loading
        loads.load({_WEIGHTS: self.model}, path, weights_only, strict, group=self._ranks.group)
        if self.lightning_module.trainer.state.fn == "fit" and self.optimizers:
            self._load_optimizers()
        return rest

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        if checkpoint.get(_OPTIMIZERS) is ...:
            self._load_optimizers()
        else:
            super().load_optimizer_state_dict(checkpoint)


class _ShardedStrategy(_Strategy):
    """Keeps the stock class from gathering or copying what a background save takes as it lies."""

    _is_sharded = True

    def lightning_module_state_dict(self) -> Any:
        if self._is_in_background:
            return get_model_state_dict(self.model)
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Any) -> Any:
        if self._is_in_background:
            return sk.OptimizerState(self.model, optimizer)
        return super().optimizer_state(optimizer)


class SingleDeviceStrategy(_Strategy, stock.SingleDeviceStrategy):  # type: ignore[misc]
    """Takes the arguments of Lightning's SingleDeviceStrategy, and loads its checkpoints too."""


class DDPStrategy(_Strategy, stock.DDPStrategy):  # type: ignore[misc]
    """Takes the arguments of Lightning's DDPStrategy, and loads its checkpoints too."""


class FSDPStrategy(_ShardedStrategy, stock.FSDPStrategy):  # type: ignore[misc]
    """Takes the arguments of Lightning's FSDPStrategy, and loads its checkpoints too."""


class ModelParallelStrategy(_ShardedStrategy, stock.ModelParallelStrategy):  # type: ignore[misc]
    """Takes the arguments of Lightning's ModelParallelStrategy, and loads its checkpoints too."""

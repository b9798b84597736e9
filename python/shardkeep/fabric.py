"""Strategies for Lightning Fabric, with checkpoints that Shardkeep saves in the background.

from shardkeep.fabric import DDPStrategy
"""

import functools
from typing import Any

import torch
from lightning.fabric import strategies as stock

import shardkeep as sk
from shardkeep._plugins import loads
from shardkeep._plugins.lightning_base import SavesInBackground, as_data, is_live

__all__ = ["DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy"]


class _Strategy(SavesInBackground, stock.Strategy):  # type: ignore[misc]
    """What the four strategies share."""

    def teardown(self) -> None:
        self._saves.close()
        super().teardown()

    def save_checkpoint(
        self, path: Any, state: Any, storage_options: Any = None, filter: Any = None
    ) -> None:
        has_optimizer = any(isinstance(value, torch.optim.Optimizer) for value in state.values())
        # Weights alone, or some of them, are for other programs to open.
        if self._leaves_saves_to_stock() or storage_options or filter or not has_optimizer:
            arguments = {"state": state, "storage_options": storage_options, "filter": filter}
            self._save_as_stock(path, functools.partial(super().save_checkpoint, **arguments))
            return
        self.wait_for_checkpoint()
        if self._is_sharded:
            # As in the stock classes, only rank 0's plain values and tensors count.
            own = {key: one for key, one in state.items() if is_live(one) or self.is_global_zero}
            parts = {key: one if is_live(one) else as_data(one) for key, one in own.items()}
        else:
            parts = as_data(self._convert_stateful_objects_in_state(state, filter={}))
        self._start_save(parts, path)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> Any:
        if (native := self._find_native(path)) is None:
            return super().load_checkpoint(path, state, strict, weights_only=weights_only)
        if is_live(state):
            raise sk.ArgumentError(f"{path} is a whole checkpoint, so load it with `fabric.load`")
        state, saved = state or {}, sk.inspect(native)
        parts = {info.path[0] for info in saved}
        if strict and (missing := [key for key in state if key not in parts]):
            raise KeyError(f"{path} lacks {missing}. To load the rest, pass `strict=False`")
        live = {key: one for key, one in state.items() if key in parts and is_live(one)}
        # No rank may have room for a sharded part that nobody has asked for.
        sharded = {info.path[0] for info in saved if self._is_sharded and len(info.blocks) > 1}
        rest = loads.read_except(native, live.keys() | (sharded - state.keys()), weights_only)
        if live:
            loads.load(live, native, weights_only, strict, group=self._ranks.group)
        state.update({key: rest.pop(key) for key in state if key in rest})
        return rest


class SingleDeviceStrategy(_Strategy, stock.SingleDeviceStrategy):  # type: ignore[misc]
    """Takes the arguments of Fabric's SingleDeviceStrategy, and loads its checkpoints too."""


class DDPStrategy(_Strategy, stock.DDPStrategy):  # type: ignore[misc]
    """Takes the arguments of Fabric's DDPStrategy, and loads its checkpoints too."""


class FSDPStrategy(_Strategy, stock.FSDPStrategy):  # type: ignore[misc]
    """Takes the arguments of Fabric's FSDPStrategy, and loads its checkpoints too."""

    _is_sharded = True


class ModelParallelStrategy(_Strategy, stock.ModelParallelStrategy):  # type: ignore[misc]
    """Takes the arguments of Fabric's ModelParallelStrategy, and loads its checkpoints too."""

    _is_sharded = True

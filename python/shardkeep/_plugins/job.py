"""What the plug-ins ask about a job: its ranks, and how its state is spread."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import shardkeep as sk

_Result = TypeVar("_Result")


class Ranks:
    """The ranks that a framework trains on: those of torch.distributed, or this process alone."""

    def __init__(self, count: int) -> None:
        self._together = dist.is_initialized() and dist.get_world_size() == count
        self.group: Any = None if self._together else sk.ALONE
        self.is_first: bool = not self._together or dist.get_rank() == 0

    def on_each(self, work: Callable[[], _Result]) -> list[_Result]:
        """Returns what `work` gave on each rank. If it raises on any rank, every rank raises."""
        if not self._together:
            return [work()]
        outcomes: list[Any] = [None] * dist.get_world_size()
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (error, None))
            raise
        dist.all_gather_object(outcomes, (None, result))
        for failure, _ in outcomes:
            if failure is not None:
                raise failure
        return [result for _, result in outcomes]

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Returns on every rank what `work` gave on rank 0, or raises what it raised."""
        return self.on_each(work if self.is_first else lambda: None)[0]

    def gather(self, value: _Result) -> list[_Result]:
        """Returns every rank's value on rank 0, and nothing on the others."""
        if not self._together:
            return [value]
        values: list[Any] = [None] * dist.get_world_size() if self.is_first else []
        dist.gather_object(value, values or None)
        return values


def is_sharded(models: Iterable[Any], optimizers: Iterable[Any]) -> bool:
    """Whether rank 0 lacks a part of these objects' state, so that all ranks must save."""
    return any(
        isinstance(module, FullyShardedDataParallel)
        or any(isinstance(parameter, DTensor) for parameter in module.parameters(recurse=False))
        for model in models
        for module in model.modules()
    ) or any(
        hasattr(getattr(optimizer, "optimizer", optimizer), "consolidate_state_dict")
        for optimizer in optimizers
    )

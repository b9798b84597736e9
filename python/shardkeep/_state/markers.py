"""What a user wraps parts of a state in. None of these does anything until a call is given it."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

from shardkeep._extension import core
from shardkeep._introspection import SCALARS, is_dtensor, is_stateful, leaves


class PerRank:
    """State that is each rank's own, such as a data loader. It holds no sharded tensor.

    It loads back by `key`, which is the rank unless one is given. `on_resize` says what a load does
    if the job's keys are not the saved ones: fail, "skip" it, put "all" saved values into `all`, or
    load it where the key was saved and "keep" it elsewhere.
    """

    def __init__(
        self,
        value: Any,
        key: int | None = None,
        on_resize: Literal["error", "skip", "all", "keep"] = "error",
    ) -> None:
        self.value = value
        self.key = key
        self.on_resize = on_resize
        #: Every saved value by key, from `read`, `gather`, or a load that met "all".
        self.all: dict[int, Any] | None = None

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})" if self.all is None else f"PerRank(all={self.all!r})"


class Sharded:
    """A rank's part of a tensor of `shape`: the box of `local`'s shape that starts at `offset`."""

    def __init__(self, local: torch.Tensor, shape: Sequence[int], offset: Sequence[int]) -> None:
        self._set(local, shape, core.Sharding.at_offset(list(shape), list(offset)))

    @classmethod
    def flat(
        cls,
        local: torch.Tensor,
        shape: Sequence[int],
        start: int,
        within: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> "Sharded":
        """Consecutive elements, from `start`, of the flattened tensor. Any beyond it are padding.

        `within` is the offset and shape of a box, if that is what was flattened.
        """
        return cls.__new__(cls)._set(local, shape, core.Sharding.flat(list(shape), start, within))

    @classmethod
    def ranges(
        cls, local: torch.Tensor, shape: Sequence[int], dim: int, ranges: Iterable[tuple[int, int]]
    ) -> "Sharded":
        """These (start, stop) ranges of dimension `dim`, joined in order, as in a fused weight."""
        sharding = core.Sharding.ranges(list(shape), dim, list(ranges))
        return cls.__new__(cls)._set(local, shape, sharding)

    def _set(self, local: torch.Tensor, shape: Sequence[int], sharding: core.Sharding) -> "Sharded":
        self.local = local
        self.shape = torch.Size(shape)
        self._sharding = sharding
        # A tensor through which training changes `local`.
        self._owner: torch.Tensor | None = None
        return self

    def __repr__(self) -> str:
        return f"Sharded(local={list(self.local.shape)}, shape={list(self.shape)})"


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class ModelState:
    """Several modules or pipeline stages as one model. They must have that model's names."""

    def __init__(self, parts: Any) -> None:
        self._parts = _as_list(parts)


class OptimizerState:
    """An optimizer's state, under the names in a model that is not in the same state.

    Either may be a list, as for a rank's several pipeline stages.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._model = model if isinstance(model, ModelState) else ModelState(model)
        self._optimizers = _as_list(optimizer)


def holds_live_parts(value: Any) -> bool:
    """Whether it holds a shard or a live object, which no checkpoint can make anew."""
    return any(
        is_dtensor(leaf)
        or isinstance(leaf, Sharded | PerRank | torch.Generator)
        or is_stateful(leaf)
        for _, leaf in leaves(value)
        if type(leaf) is not torch.Tensor and type(leaf) not in SCALARS
    )

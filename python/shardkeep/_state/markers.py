"""The public classes that mark a part of a state as sharded, per rank, or one model's.

They only hold their arguments. `_dispatch` acts on them when a save or a load meets them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from shardkeep._errors import ArgumentError
from shardkeep._extension import HAS_TORCH, core
from shardkeep._introspection import SCALARS, is_dtensor, is_stateful, leaves

if HAS_TORCH:
    import torch


class PerRank:
    """Marks a value that is each rank's own, such as a data loader's state.

    Every rank's value is saved, and a load gives each rank its own back.

    Args:
        value: Anything that a state may hold, except a sharded tensor. After a load, read it from
            the attribute `value`.
        key (default None): The integer under which this rank's value is saved and loaded, such as
            its data-parallel index. None means the rank.
        on_resize (default "error"): What a load does if the job's keys are not the saved keys, as
            on another number of ranks. "error" fails. "skip" leaves `value` as it is. "keep" loads
            `value` where its key was saved, and leaves it elsewhere. "all" puts every saved value
            into `all`, for you to share out.

    Attributes:
        all: Every saved value by key, from `read`, from `gather`, or from a load that applied
            "all". Otherwise None.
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
        self.all: dict[int, Any] | None = None

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})" if self.all is None else f"PerRank(all={self.all!r})"


class Sharded:
    """Marks a tensor as this rank's part of a larger one. A DTensor needs no such mark.

    For example, the rank with rows 4 to 7 of an [8, 3] matrix has `Sharded(rows, (8, 3), (4, 0))`.
    In a save, the ranks' parts must cover the whole tensor, and may overlap only by being the same
    box. `Sharded.flat`, `Sharded.ranges` and `Sharded.join` describe parts that are not one box.

    Args:
        local: This rank's tensor. A load fills it in place, and it stays in the attribute `local`.
        shape: The shape of the whole tensor.
        offset: The index in the whole tensor of `local`'s first element.
    """

    def __init__(self, local: "torch.Tensor", shape: Sequence[int], offset: Sequence[int]) -> None:
        self._set(local, shape, core.Sharding.at_offset(list(shape), list(offset)))

    @classmethod
    def flat(
        cls,
        local: "torch.Tensor",
        shape: Sequence[int],
        start: int,
        within: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> "Sharded":
        """Marks consecutive elements of a flattened tensor, as FSDP1 and ZeRO hold them.

        Args:
            local: This rank's elements. Any that lie beyond the end of the flattened tensor are
                padding.
            shape: The shape of the whole tensor, before flattening.
            start: The position in the flattened tensor of `local`'s first element.
            within (default None): The (offset, shape) of a box, if only that box of the whole
                tensor was flattened, as under tensor parallelism.
        """
        return cls.__new__(cls)._set(local, shape, core.Sharding.flat(list(shape), start, within))

    @classmethod
    def ranges(
        cls,
        local: "torch.Tensor",
        shape: Sequence[int],
        dim: int,
        ranges: Iterable[tuple[int, int]],
    ) -> "Sharded":
        """Marks several ranges of one dimension that are joined, as in a fused QKV weight.

        Args:
            local: This rank's tensor: the ranges, concatenated along `dim`.
            shape: The shape of the whole tensor.
            dim: The dimension that is cut.
            ranges: The (start, stop) of each range in the whole tensor, in the order of `local`.
        """
        sharding = core.Sharding.ranges(list(shape), dim, list(ranges))
        return cls.__new__(cls)._set(local, shape, sharding)

    @classmethod
    def join(cls, parts: Iterable["Sharded"]) -> "Sharded":
        """Marks several separate tensors of this rank as parts of one, such as stacked layers.

        Args:
            parts: At least one Sharded, all with the same `shape`, dtype and device. A load fills
                each part's own `local`.
        """
        singles = [single for part in parts for single in part._parts or [part]]
        if not singles:
            raise ArgumentError("`Sharded.join` needs at least one part")
        first = singles[0]
        if len(singles) == 1:
            return first
        joined = cls.__new__(cls)._set(first.local, first.shape, first._sharding)
        joined._parts = singles
        return joined

    def _set(
        self, local: "torch.Tensor", shape: Sequence[int], sharding: core.Sharding
    ) -> "Sharded":
        self.local = local
        self.shape = torch.Size(shape)
        self._sharding = sharding
        # What `join` was given, which then stands in for `local` and `_sharding`.
        self._parts: list[Sharded] = []
        # The parameter that `local` is a detached view of, if any. Training changes that
        # parameter's version counter, so the engine watches it too.
        self._owner: torch.Tensor | None = None
        return self

    def __repr__(self) -> str:
        return f"Sharded(local={list(self.local.shape)}, shape={list(self.shape)})"


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


class ModelState:
    """Presents several modules or pipeline stages as one model.

    Args:
        parts: A module or a pipeline stage, or a list of them. Each must name its layers as the
            whole model does, such as "layers.7" and not "layers.0" for a later stage.
    """

    def __init__(self, parts: Any) -> None:
        self._parts = _as_list(parts)


class OptimizerState:
    """Pairs an optimizer with its model, for a state that does not hold that model.

    An optimizer's state is saved under the names of the model's parameters. A state that holds both
    objects needs no OptimizerState.

    Args:
        model: The model, a ModelState, or a list of modules or pipeline stages. Its own weights are
            not saved.
        optimizer: The optimizer, or a list of them, such as one for each stage.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        self._model = model if isinstance(model, ModelState) else ModelState(model)
        self._optimizers = _as_list(optimizer)


def holds_live_parts(value: Any) -> bool:
    """Whether nested containers hold a shard or a live object.

    A load can only fill such a part in place. It cannot make the part anew from the checkpoint, so
    it must not replace the container.
    """
    return any(
        is_dtensor(leaf)
        or isinstance(leaf, Sharded | PerRank | torch.Generator)
        or is_stateful(leaf)
        for _, leaf in leaves(value)
        if type(leaf) is not torch.Tensor and type(leaf) not in SCALARS
    )

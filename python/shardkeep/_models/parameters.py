"""How the tensors that an optimizer steps correspond to the model's named parameters.

Usually a stepped tensor is one parameter. Under FSDP1 it may be a flat tensor that holds ranges of
several. `Model.stepped` makes these records, and the optimizer adapter saves state by their names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._introspection import is_dtensor
from shardkeep._state.markers import Sharded


@dataclass(frozen=True)
class Member:
    """One named parameter of the model, as this rank holds it within a SteppedTensor."""

    # The parameter's plain names. A tied parameter has several.
    names: list[str]
    # The shape of the whole parameter.
    shape: Sequence[int]
    # Under FSDP1, the slice of the stepped tensor that belongs to this parameter. It holds `count`
    # elements of the flattened parameter, from position `start`.
    elements: slice | None = None
    start: int = 0
    count: int = 0
    # Under FSDP1 with tensor parallelism, the offset and shape of the box that was flattened.
    within: tuple[Sequence[int], Sequence[int]] | None = None

    def part_of(self, tensor: torch.Tensor) -> Any:
        """This parameter's part of `tensor`, which is the stepped tensor or a moment of it."""
        if self.elements is None:
            return tensor
        local = tensor.detach().view(-1)[self.elements]
        return Sharded.flat(local, self.shape, self.start, self.within)

    def elements_of(self, whole: torch.Tensor) -> torch.Tensor:
        """The elements that this rank holds, cut from a value for the whole parameter."""
        if is_dtensor(whole):
            whole = whole.to_local()
        elif self.within is not None:
            whole = whole[tuple(slice(at, at + n) for at, n in zip(*self.within, strict=True))]
        return whole.detach().reshape(-1)[self.start :][: self.count]


@dataclass(frozen=True)
class SteppedTensor:
    """A tensor that an optimizer may have been given, and the named parameters that it holds."""

    parameter: torch.Tensor
    members: list[Member]
    # Under FSDP1, this rank's elements. `parameter` cannot be used for those, since FSDP1 may have
    # pointed it at gathered data.
    shard: torch.Tensor | None = None

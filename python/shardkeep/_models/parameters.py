"""The tensors that optimizers step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._introspection import is_dtensor
from shardkeep._state.markers import Sharded


@dataclass(frozen=True)
class Member:
    """One of the model's parameters, as this rank holds it in a tensor that an optimizer steps."""

    #: More than one if it is tied.
    names: list[str]
    shape: Sequence[int]
    #: Its elements in the stepped tensor, if that is flat, and which of its own is the first.
    elements: slice | None = None
    start: int = 0
    count: int = 0
    #: Under tensor parallel, the offset and shape of the box that was flattened.
    within: tuple[Sequence[int], Sequence[int]] | None = None

    def part_of(self, tensor: torch.Tensor) -> Any:
        """Its part of the stepped tensor, or of one like that."""
        if self.elements is None:
            return tensor
        local = tensor.detach().view(-1)[self.elements]
        return Sharded.flat(local, self.shape, self.start, self.within)

    def elements_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Those of the parameter's elements that `elements` has."""
        if is_dtensor(whole):
            whole = whole.to_local()
        elif self.within is not None:
            whole = whole[tuple(slice(at, at + n) for at, n in zip(*self.within, strict=True))]
        return whole.detach().reshape(-1)[self.start :][: self.count]


@dataclass(frozen=True)
class SteppedTensor:
    """A tensor that an optimizer may have been given."""

    parameter: torch.Tensor
    members: list[Member]
    #: For a flat one: its elements on this rank. FSDP may be showing others in `parameter`.
    shard: torch.Tensor | None = None

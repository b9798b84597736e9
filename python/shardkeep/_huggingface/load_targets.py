"""Finds the live memory that a published tensor is loaded into, when the two differ in shape.

One expert's weight, for example, is loaded into a slice of the tensor that stacks all experts, of
which this rank may hold only a shard. `load` calls `target_for`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardkeep._errors import UnsupportedError
from shardkeep._huggingface.tracing import Cut, Dims
from shardkeep._introspection import is_dtensor, local_of
from shardkeep._state.adapter import Adapter
from shardkeep._state.context import CallContext
from shardkeep._state.markers import Sharded
from shardkeep._state.tensors import unwrap


class _Piece(NamedTuple):
    """A view of live memory that receives the box of a saved tensor at `offset`."""

    offset: Dims
    view: torch.Tensor

    def span(self, dim: int) -> tuple[int, int]:
        return self.offset[dim], self.offset[dim] + self.view.shape[dim]


class LocalBoxes:
    """The boxes of one live tensor that this rank holds, and their memory."""

    def __init__(self, call: CallContext, name: str, value: Any) -> None:
        self.is_whole = not (is_dtensor(value) or isinstance(value, Sharded))
        self.owner = value._owner if isinstance(value, Sharded) else value
        local = unwrap(value.local if isinstance(value, Sharded) else local_of(value))
        if local is None:
            raise UnsupportedError(
                f"{name!r} is made of several tensors, so it cannot be put together from the "
                "published ones. Load the model before it is quantized"
            )
        self.local = local.detach()
        shape, strides = list(local.shape), list(local.stride())
        if isinstance(value, Sharded):
            self._boxes = value._sharding.boxes(shape, strides)
        elif is_dtensor(value):
            self._boxes = call.placing(value._spec).boxes(list(value.shape), shape, strides)
        else:
            self._boxes = [([0] * len(shape), shape, 0, strides)]

    def pieces(self, cut: Cut) -> list[_Piece]:
        """Views of this rank's memory for the parts of `cut` that it holds."""
        pieces = []
        for offset, shape, start, strides in self._boxes:
            if part := cut.within(offset, shape):
                steps = zip(part.at, offset, strides, strict=True)
                first = self.local.storage_offset() + start + sum((a - b) * s for a, b, s in steps)
                size, stride = part.along_source(part.size), part.along_source(strides)
                pieces.append(_Piece(part.start, self.local.as_strided(size, stride, first)))
        return pieces


class _JoinedPieces(Adapter):
    """Loads several pieces of one saved tensor through a buffer.

    A template has only one tensor for each name, so the engine fills the buffer, and `restore`
    copies each piece to its place.
    """

    def __init__(self, shape: Sequence[int], pieces: list[_Piece], live: list[LocalBoxes]) -> None:
        super().__init__()
        self._shape = shape
        self._pieces = pieces
        self._live = live

    def capture(self) -> Any:
        shape, pieces, like = self._shape, self._pieces, self._live[0].local
        dims = range(len(shape))
        cut = [d for d in dims if any(piece.view.shape[d] != shape[d] for piece in pieces)]
        spans = sorted(piece.span(cut[0]) for piece in pieces) if len(cut) == 1 else []
        # If the pieces are disjoint ranges of one dimension, the buffer is just those ranges.
        # Otherwise it is the smallest box around all pieces.
        if spans and all(a[1] <= b[0] for a, b in itertools.pairwise(spans)):
            sizes = [piece.view.shape[cut[0]] for piece in pieces]
            buffer = torch.cat([piece.view for piece in pieces], cut[0])
            self._parts = list(buffer.split(sizes, cut[0]))
            target = Sharded.ranges(buffer, shape, cut[0], [p.span(cut[0]) for p in pieces])
        else:
            low = [min((piece.span(d)[0] for piece in pieces), default=0) for d in dims]
            high = [max((piece.span(d)[1] for piece in pieces), default=0) for d in dims]
            buffer = like.new_empty([b - a for a, b in zip(low, high, strict=True)])
            self._parts = [
                buffer[tuple(slice(*(n - low[d] for n in piece.span(d))) for d in dims)]
                for piece in pieces
            ]
            target = Sharded(buffer, shape, low)
        self._buffer, self._version = buffer, buffer._version
        return target

    def restore(self, loaded: Any) -> None:
        # An unchanged version counter means that the load has left the buffer out.
        if self._buffer._version == self._version:
            return
        for piece, part in zip(self._pieces, self._parts, strict=True):
            piece.view.copy_(part)
        # Mark the live tensors as filled, also on a rank whose shard is empty.
        torch.autograd.graph.increment_version([held.local for held in self._live])


def target_for(shape: Sequence[int], cuts: Sequence[tuple[LocalBoxes, Cut]]) -> Any:
    """The template's entry for a saved tensor of `shape`.

    `cuts` has each live tensor that takes elements of the saved one, with the cut that it takes.
    """
    pieces = [piece for held, cut in cuts for piece in held.pieces(cut)]
    if len(cuts) > 1 or len(pieces) > 1:
        return _JoinedPieces(shape, pieces, [held for held, _ in cuts])
    held = cuts[0][0]
    nothing = (0,) * len(shape)
    offset, view = pieces[0] if pieces else (nothing, held.local.as_strided(nothing, nothing))
    if held.is_whole and view.shape == tuple(shape):
        return view
    target = Sharded(view, shape, offset)
    target._owner = held.owner
    return target

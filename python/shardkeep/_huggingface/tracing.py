"""Tensors without data, which record where another library's code moves their elements.

`conversion_tables` and `peft_names` pass them through transformers and peft. They support only
operations that move whole boxes, such as cat, chunk and transpose. Any other operation raises.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Dims = tuple[int, ...]


class Cut(NamedTuple):
    """One box of a traced tensor, and where its elements come from.

    The box has the shape `size`, and starts at the index `at` of the traced tensor. Its elements
    are those of the tensor named `source`, from the index `start`.
    """

    source: str
    start: Dims
    at: Dims
    size: Dims
    # For each dimension of the box, the dimension of the source that runs along it. -1 marks a
    # dimension of size 1 that the source lacks.
    dims: Dims

    def within(self, offset: Sequence[int], shape: Sequence[int]) -> "Cut | None":
        """The part of this cut that lies in a box of the traced tensor, or None."""
        at = tuple(map(max, self.at, offset))
        ends = zip(self.at, self.size, offset, shape, at, strict=True)
        size = tuple(min(a + n, b + m) - first for a, n, b, m, first in ends)
        if any(extent <= 0 for extent in size):
            return None
        start = list(self.start)
        for along, old, new in zip(self.dims, self.at, at, strict=True):
            if along >= 0:
                start[along] += new - old
        return Cut(self.source, tuple(start), at, size, self.dims)

    def along_source(self, numbers: Sequence[int]) -> Dims:
        """Reorders the box's sizes or strides into the order of the source's dimensions."""
        known = dict(zip(self.dims, numbers, strict=True))
        return tuple(known.get(dim, 1) for dim in range(len(self.start)))


def _replaced(numbers: Sequence[int], dim: int, number: int) -> Dims:
    """A copy of `numbers` with `number` at position `dim`."""
    return (*numbers[:dim], number, *numbers[dim + 1 :])


class TracedTensor:
    """A shape, and the cuts of named source tensors that fill it."""

    def __init__(self, shape: Sequence[int], cuts: list[Cut]) -> None:
        self.shape = torch.Size(shape)
        self.ndim = len(shape)
        self.cuts = cuts

    @classmethod
    def named(cls, name: str, shape: Sequence[int]) -> "TracedTensor":
        """A traced tensor that is the whole source tensor `name`."""
        zeros = (0,) * len(shape)
        return cls(shape, [Cut(name, zeros, zeros, tuple(shape), tuple(range(len(shape))))])

    def is_all_of(self, name: str, shape: Sequence[int]) -> bool:
        """Whether this is the source tensor `name` of `shape`, with no element moved."""
        return self.shape == tuple(shape) and all(
            cut.source == name
            and cut.start == cut.at
            and all(along == dim or cut.size[dim] == 1 for dim, along in enumerate(cut.dims))
            for cut in self.cuts
        )

    def _index(self, dim: int) -> int:
        return range(self.ndim)[dim]

    def _arranged(self, order: Sequence[int]) -> "TracedTensor":
        """This tensor with its dimensions in `order`, where -1 adds a dimension of size 1.

        A dimension that `order` leaves out must have size 1.
        """

        def pick(numbers: Sequence[int], new: int) -> Dims:
            return tuple(numbers[dim] if dim >= 0 else new for dim in order)

        cuts = [
            Cut(cut.source, cut.start, pick(cut.at, 0), pick(cut.size, 1), pick(cut.dims, -1))
            for cut in self.cuts
        ]
        return TracedTensor(pick(self.shape, 1), cuts)

    def _shifted(self, dim: int, by: int) -> list[Cut]:
        return [cut._replace(at=_replaced(cut.at, dim, cut.at[dim] + by)) for cut in self.cuts]

    # The methods below imitate those of torch with the same names.

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "TracedTensor":
        return self

    clone = detach = contiguous

    def transpose(self, dim0: int, dim1: int) -> "TracedTensor":
        order = list(range(self.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._arranged(order)

    def squeeze(self, dim: int | None = None) -> "TracedTensor":
        chosen = range(self.ndim) if dim is None else [self._index(dim)]
        return self._arranged([d for d, n in enumerate(self.shape) if n != 1 or d not in chosen])

    def unsqueeze(self, dim: int) -> "TracedTensor":
        order = list(range(self.ndim))
        order.insert(range(self.ndim + 1)[dim], -1)
        return self._arranged(order)

    def narrow(self, dim: int, start: int, length: int) -> "TracedTensor":
        dim = self._index(dim)
        shape = _replaced(self.shape, dim, length)
        moved = (cut.within((0,) * self.ndim, shape) for cut in self._shifted(dim, -start))
        return TracedTensor(shape, [cut for cut in moved if cut])

    def chunk(self, chunks: int, dim: int = 0) -> list["TracedTensor"]:
        extent = self.shape[dim]
        step = -(-extent // chunks)
        return [self.narrow(dim, at, min(step, extent - at)) for at in range(0, extent, step)]

    def unbind(self, dim: int = 0) -> list["TracedTensor"]:
        return [part.squeeze(dim) for part in self.chunk(self.shape[dim], dim)]

    @staticmethod
    def cat(tensors: Sequence["TracedTensor"], dim: int = 0) -> "TracedTensor":
        first = tensors[0]
        dim = first._index(dim)
        cuts: list[Cut] = []
        extent, others = 0, _replaced(first.shape, dim, 0)
        for tensor in tensors:
            if tensor.ndim != first.ndim or _replaced(tensor.shape, dim, 0) != others:
                raise ValueError(f"{list(first.shape)} and {list(tensor.shape)} cannot be joined")
            cuts += tensor._shifted(dim, extent)
            extent += tensor.shape[dim]
        return TracedTensor(_replaced(first.shape, dim, extent), cuts)

    @staticmethod
    def stack(tensors: Sequence["TracedTensor"], dim: int = 0) -> "TracedTensor":
        return TracedTensor.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

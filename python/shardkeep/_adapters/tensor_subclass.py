"""The adapter for a tensor subclass that is made of several tensors, such as a weight with scales.

The parts come from `__tensor_flatten__`. Inside a DTensor, a part that is cut where the tensor is
cut is saved as a shard, and so loads on other ranks. Any other part is saved as a copy, and if the
ranks' copies differ, only the same ranks can load them. `_dispatch` makes the adapter, and the
optimizer adapter calls `empty_subclass` for quantized moments.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._introspection import is_dtensor, local_of
from shardkeep._state.adapter import CLASS_TOPIC, Adapter
from shardkeep._state.composites import SUBCLASS_KIND, tensor_class_of, unflatten
from shardkeep._state.context import CallContext
from shardkeep._state.markers import Sharded
from shardkeep._state.tensors import dtensor_like, unwrap
from shardkeep._values.codec import CLASS_KEY, Composite, dtype_named
from shardkeep._values.user_classes import name_of

# Matches the names of one-dimensional parts that have a few elements for each block of the
# flattened tensor. Shapes alone cannot tell such a part from a lookup table of fixed size.
_PER_BLOCK = re.compile("scale|zero|codes|data|absmax")


@dataclass(frozen=True)
class ShardBox:
    """The box that this rank holds of a tensor of `shape`: `size` elements from `offset`."""

    shape: Sequence[int]
    offset: Sequence[int]
    size: Sequence[int]

    def _is_flat(self) -> bool:
        """Whether the box is whole rows, and so one range of the flattened tensor."""
        return list(self.size[1:]) == list(self.shape[1:])

    def _flattened(self) -> "ShardBox":
        row = math.prod(self.shape[1:])
        return ShardBox([self.shape[0] * row], [self.offset[0] * row], [self.size[0] * row])

    def _scaled(self, ratios: Sequence[tuple[int, int]]) -> "ShardBox | None":
        """This box with each dimension multiplied by a ratio (numerator, denominator).

        None if an edge of the box or of the tensor would fall inside an element.
        """
        scaled = []
        for numbers in self.shape, self.offset, self.size:
            pairs = [divmod(n * up, down) for n, (up, down) in zip(numbers, ratios, strict=True)]
            if any(rest for _, rest in pairs):
                return None
            scaled.append([number for number, _ in pairs])
        return ShardBox(*scaled)

    def of_live(self, name: str, local: Sequence[int]) -> "ShardBox | None":
        """The box of the part `name`, whose shape on this rank is `local`. None if it is a copy.

        For example, if this box is rows 64 to 127 of a weight and the local scales have 2 rows,
        then those are rows 2 and 3 of the whole scales.
        """
        if len(local) == 1 and len(self.shape) != 1 and self._is_flat():
            if local[0] == self.size[0]:
                return ShardBox(self.shape[:1], self.offset[:1], local)
            return self._flattened().of_live(name, local)
        if len(local) != len(self.shape):
            return None
        if len(local) == 1 and local[0] != self.size[0] and not _PER_BLOCK.search(name):
            return None
        ratios = []
        for own, size, whole in zip(local, self.size, self.shape, strict=True):
            if own == 1 < size < whole and len(local) > 1:
                # The part may be one scale for the whole tensor, so treat it as a copy.
                return None
            ratios.append((1, 1) if own == size else (own, max(size, 1)))
        return self._scaled(ratios)

    def of_saved(self, shape: Sequence[int]) -> "ShardBox | None":
        """This rank's box of a part that was saved in shards, and whose whole shape is `shape`.

        None if this rank's shard would split an element of the part, such as a block's scale.
        """
        if len(shape) != len(self.shape):
            return self._flattened().of_saved(shape) if self._is_flat() else None
        return self._scaled([(n, max(own, 1)) for n, own in zip(shape, self.shape, strict=True)])


def shard_box_of(call: CallContext, tensor: Any) -> ShardBox | None:
    """This rank's box of a sharded DTensor. None if it is not sharded, or is several boxes here."""
    if not is_dtensor(tensor) or not any(hasattr(p, "dim") for p in tensor.placements):
        return None
    shape, size = list(tensor.shape), list(tensor._local_tensor.shape)
    boxes = call.placing(tensor._spec).boxes(shape, size, [0] * len(size))
    if len(boxes) > 1:
        return None
    return ShardBox(shape, boxes[0][0] if boxes else [0] * len(shape), size)


def _with_shape(context: Any, old: Any, new: Any) -> Any:
    """Replaces the shape `old` with `new` in a context from `__tensor_flatten__`.

    A context may hold the local tensor's shape. That differs between ranks, so the whole tensor's
    shape is saved in its place.
    """
    if isinstance(context, torch.Size):
        return torch.Size(new) if list(context) == list(old) else context
    if type(context) is dict:
        return {key: _with_shape(value, old, new) for key, value in context.items()}
    if type(context) in (list, tuple):
        return type(context)(_with_shape(value, old, new) for value in context)
    return context


def empty_subclass(
    call: CallContext, tag: Composite, saved: Mapping[Any, core.SavedTensor | None], like: Any
) -> Any:
    """Makes an unfilled tensor of the saved subclass, for an optimizer that has no state yet.

    `saved` describes its parts. It gets the device and the sharding of the parameter `like`.
    """
    kind = tensor_class_of(tag, call.classes)
    if kind is None:
        raise MismatchError(f"it was saved as a {tag.name!r}, which the program has not imported")
    shape = tag.details["shape"]
    place = shard_box_of(call, like) if list(like.shape) == shape else None
    device = call.materializer.device_of(like)
    parts = {}
    for name, tensor in saved.items():
        if tensor is None:
            raise MismatchError(f"its part {name!r} is made of parts too, and it has no such value")
        size: Sequence[int] = tensor.shape
        if place is not None and name in (tag.details["sharded"] or ()):
            own = place.of_saved(tensor.shape)
            if own is None:
                raise MismatchError(
                    f"its part {name!r} has an element for each block, and a shard of "
                    f"{list(place.size)} at {list(place.offset)} would split a block. Resume on "
                    "ranks whose shards are whole blocks"
                )
            size = own.size
        parts[name] = torch.empty(size, dtype=dtype_named(tensor.dtype), device=device)
    local_shape = shape if place is None else place.size
    context = _with_shape(tag.details["context"], shape, local_shape)
    local = unflatten(kind, parts, context, local_shape)
    return dtensor_like(like, local) if is_dtensor(like) and list(like.shape) == shape else local


class SubclassAdapter(Adapter):
    """Saves a tensor subclass as the map of its parts. A load fills the parts in place."""

    def __init__(self, tensor: Any, place: ShardBox | None) -> None:
        self._local = local = local_of(tensor)
        names, context = local.__tensor_flatten__()
        self._parts: dict[str, Any] = {}
        sharded = []
        for name in names:
            part = self._parts[name] = getattr(local, name)
            own = None if place is None else place.of_live(name, part.shape)
            if unwrap(part) is None:
                self._parts[name] = SubclassAdapter(part, own)
            elif own is not None:
                self._parts[name] = Sharded(part, own.shape, own.offset)
            if own is not None:
                sharded.append(name)
        shape = list(tensor.shape if place is None else place.shape)
        details = {
            "shape": shape,
            "context": _with_shape(context, local.shape, shape),
            "sharded": sharded if place is not None or local.shape != tensor.shape else None,
        }
        self._tag = Composite(SUBCLASS_KIND, name_of(type(local)), details)
        # One part, whose version counter shows whether a load has filled the tensor.
        self._probe = unwrap(getattr(local, names[0])) if names else None

    def capture(self) -> Any:
        self.remarks.notes = [((), CLASS_TOPIC, self._tag)]
        return self._parts | {CLASS_KEY: self._tag}

    def prepare(self, saved: core.Saved) -> Any:
        tag = next(
            (tag for at, topic, tag in saved.notes() if not at and topic == CLASS_TOPIC), None
        )
        name = self._tag.name.rpartition(":")[2]
        if isinstance(tag, Composite) and tag.name.rpartition(":")[2] != name:
            raise MismatchError(f"it was saved as a {tag.name!r}, and is a {self._tag.name!r}")
        if any(not path and tensor for path, tensor in saved.leaves()):
            raise MismatchError(
                f"it was saved as a plain tensor, and is a {name}. Load it before it is quantized"
            )
        self._version = None if self._probe is None else self._probe._version
        return dict(self._parts)

    def restore(self, loaded: Any) -> None:
        """Raises the outer tensor's version counter if its parts were filled."""
        if self._probe is None or self._probe._version != self._version:
            torch.autograd.graph.increment_version(self._local)

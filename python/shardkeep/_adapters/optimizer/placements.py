"""Records and restores how the tensors in an optimizer's state are sharded.

A fresh optimizer has no state whose sharding a load could copy. By default, a tensor of its
parameter's shape is sharded like the parameter, and any other is whole. Where that is not so, the
save leaves a note with the placements. The optimizer's `adapter` and `parameter_state` call
`note_layouts`, and its `load` makes a `SavedLayouts`.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch

from shardkeep._adapters.templates import Keys, SavedNode
from shardkeep._adapters.tensor_subclass import empty_subclass
from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._introspection import dotted, is_dtensor, is_stateful, leaves, local_of
from shardkeep._state.adapter import BLANK, CLASS_TOPIC, Note
from shardkeep._state.composites import compose, numbered_parts
from shardkeep._state.context import CallContext
from shardkeep._values.codec import CLASS_KEY, Composite, Unrestorable, dtype_named

_TOPIC = "placements"
# The topic of the note with the order of a tensor's dimensions in memory. A load restores that
# order, because it decides how a matrix product with the tensor is rounded.
_ORDER = "dimension order"


def is_reduced(saved: Sequence[int], shape: Sequence[int]) -> bool:
    """Whether `saved` is `shape` with any sizes cut to 1, like Adafactor's [8, 1] for [8, 4]."""
    return len(saved) == len(shape) and all(s in (1, n) for s, n in zip(saved, shape, strict=True))


def _described(placement: Any) -> Any:
    """A DTensor placement as a plain list for a note. `_placement` reverses this."""
    if placement.is_partial():
        return ["partial", placement.reduce_op, getattr(placement, "norm_type", None)]
    if placement.is_replicate():
        return ["replicate"]
    return ["shard", placement.dim, getattr(placement, "split_factor", None)]


def _placement(kind: str, first: Any = None, second: Any = None) -> Any:
    kinds = import_module("torch.distributed.tensor.placement_types")
    if kind == "shard":
        strided = kinds._StridedShard
        return kinds.Shard(first) if second is None else strided(first, split_factor=second)
    if kind != "partial":
        return kinds.Replicate()
    norms = import_module("torch.distributed.tensor._ops._math_ops")
    return kinds.Partial(first) if second is None else norms._NormPartial(norm_type=second)


def _is_partial_only(tensor: Any) -> bool:
    """Whether a DTensor is Partial and not sharded, so that each rank has one term of a reduction.

    Each rank's term is saved as that rank's own copy.
    """
    placements = tensor._spec.placements
    for placement in placements:
        if hasattr(placement, "dim"):
            return False
    return any(placement.is_partial() for placement in placements)


def _in_order(tensor: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """An unfilled tensor like `tensor`, whose dimensions lie in memory in `order`.

    Without an order, the result is `tensor` itself.
    """
    if order is None:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)


def _is_laid_out_like(tensor: Any, like: Any) -> bool:
    """Whether the DTensor `tensor` has the shape and the placements of `like`."""
    if not is_dtensor(like):
        return False
    own, other = tensor._spec, like._spec
    if own is other:
        return True
    # In torch 2.5, a strided shard equals a plain one, so the types are compared too.
    are_alike = own.placements == other.placements and tensor.shape == like.shape
    return are_alike and [*map(type, own.placements)] == [*map(type, other.placements)]


def note_layouts(value: Any, like: Any, path: Keys, notes: list[Note]) -> Any:
    """Returns `value` as it is to be saved, and notes each tensor in it with an unusual layout.

    `like` is the parameter that `value` belongs to, or None. `path` is where `value` is saved.
    """
    if isinstance(value, torch.Tensor):
        return _note_layout(value, like, path, notes)
    if isinstance(value, torch.Generator) or is_stateful(value):
        return Unrestorable(value)
    parts = numbered_parts(value)
    if parts and any(isinstance(leaf, torch.Tensor) for _, leaf in leaves(parts)):
        value = parts
    if type(value) is dict:
        return {key: note_layouts(item, like, (*path, key), notes) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(note_layouts(v, like, (*path, i), notes) for i, v in enumerate(value))
    return value


def _note_layout(tensor: Any, like: Any, path: Keys, notes: list[Note]) -> Any:
    """What `note_layouts` does for one tensor."""
    local = local_of(tensor)
    if type(local) is torch.Tensor and local.layout == torch.strided and not local.is_contiguous():
        order = sorted(range(local.dim()), key=lambda dim: -local.stride(dim))
        notes.append((path, _ORDER, order))
    if local is not tensor:
        if not _is_laid_out_like(tensor, like):
            description = [list(tensor.device_mesh.shape), list(map(_described, tensor.placements))]
            notes.append((path, _TOPIC, description))
        return local if _is_partial_only(tensor) else tensor
    if is_dtensor(like) and is_reduced(tensor.shape, like.shape):
        # Without this note, a load would shard this plain tensor like its parameter.
        notes.append((path, _TOPIC, None))
    return tensor


class SavedLayouts:
    """Makes the tensors that an optimizer's state is loaded into, following the saved notes."""

    def __init__(self, call: CallContext, saved: core.Saved) -> None:
        self._call = call
        notes = {(dotted(*path), topic): value for path, topic, value in saved.notes()}
        self._notes: dict[tuple[str | None, str], Any] = dict(notes.items())
        # The last key of each path that has a note. Most paths have none, and need no dotted name.
        self._noted = {name.rpartition(".")[2] for name, _ in notes}
        # The Partial DTensors, by the id of the local tensor that stands for each in the template.
        self._summands: dict[int, Any] = {}

    def has_note(self, path: Keys) -> bool:
        """Whether the tensor at `path` was saved with a note on its placements or its order."""
        name = self._name_of(path)
        return (name, _TOPIC) in self._notes or (name, _ORDER) in self._notes

    def _name_of(self, path: Keys) -> str | None:
        """The name under which `_notes` has any notes on `path`, or None if it surely has none."""
        last = str(path[-1]).rpartition(".")[2] if path else ""
        return dotted(*path) if not last or last in self._noted else None

    def has_placements(self, root: str) -> bool:
        """Whether any tensor under the top-level key `root` has a note on its placements."""
        return any(topic == _TOPIC and str(at).startswith(f"{root}.") for at, topic in self._notes)

    def template(self, node: SavedNode, live: Any, path: Keys, like: Any, is_own: bool) -> Any:
        """A template with the structure of `node`, which reuses tensors of `live` where they fit.

        `like` is a parameter that supplies the device and the mesh. `is_own` says that the state
        belongs to that parameter, and is not shared state.
        """
        if node.tensor is not None:
            return self._tensor(node.tensor, live, path, like, is_own)
        if not node.children:
            return BLANK
        tag = self._notes.get((self._name_of(path), CLASS_TOPIC))
        if isinstance(tag, Composite) and CLASS_KEY in node.children:
            parts = {key: child.tensor for key, child in node.children.items() if key != CLASS_KEY}
            try:
                return empty_subclass(self._call, tag, parts, like)
            except MismatchError as error:
                raise MismatchError(f"{dotted(*path)!r}: {error}") from None
        own = dict(enumerate(live)) if isinstance(live, list | tuple | deque) else live
        own = own if isinstance(own, Mapping) else {}
        items = {
            key: self.template(child, own.get(key), (*path, key), like, is_own)
            for key, child in node.children.items()
        }
        return node.kind(items[i] for i in range(len(items))) if node.is_sequence() else items

    def _placements(self, shape: list[int], path: Keys, like: Any, is_own: bool) -> Any:
        """The placements on `like`'s mesh for the tensor at `path`. None for a plain tensor."""
        if (self._name_of(path), _TOPIC) in self._notes:
            description = self._notes[dotted(*path), _TOPIC]
            mesh, own = description or ([], [])
            now = list(like.device_mesh.shape) if is_dtensor(like) else []
            if any(each[0] == "partial" for each in own) and mesh != now:
                raise MismatchError(
                    f"{dotted(*path)!r} has a partial value for each rank of a mesh of {mesh}, so "
                    "only the same ranks can load it"
                )
            if description is None or not now:
                return None
            if len(mesh) == len(now):
                return [_placement(*each) for each in own]
            if shape != list(like.shape) and not is_reduced(shape, like.shape):
                return [_placement("replicate")] * len(now)
        elif not (is_own and is_dtensor(like) and is_reduced(shape, like.shape)):
            return None
        return [
            # Shard the tensor like its parameter, unless the sharded dimension is reduced.
            _placement("replicate")
            if hasattr(p, "dim") and shape[p.dim] != like.shape[p.dim]
            else p
            for p in like.placements
        ]

    def _tensor(
        self, saved: core.SavedTensor, live: Any, path: Keys, like: Any, is_own: bool
    ) -> torch.Tensor:
        shape, dtype = saved.shape, dtype_named(saved.dtype)
        placements = self._placements(shape, path, like, is_own)
        is_tensor = isinstance(live, torch.Tensor) and not live.is_meta
        order = self._notes.get((self._name_of(path), _ORDER))
        if placements is None:
            fits = type(live) is torch.Tensor and (list(live.shape), live.dtype) == (shape, dtype)
            fits = fits and is_tensor and live.layout == torch.strided and live.is_contiguous()
            if fits and order is None:
                return live
            # A scalar starts on the CPU, as torch's "step" does. load_state_dict may move it.
            device = self._call.materializer.device_of(like) if shape else "cpu"
            device = live.device if is_tensor else device
            return _in_order(torch.empty(shape, dtype=dtype, device=device), order)
        tensors = import_module("torch.distributed.tensor")
        whole = [_placement("replicate") if p.is_partial() else p for p in placements]
        made = tensors.zeros(shape, dtype=dtype, device_mesh=like.device_mesh, placements=whole)
        if order is not None:
            strides = _in_order(torch.empty(shape, device="meta"), order).stride()
            local = _in_order(made._local_tensor, order)
            made = tensors.DTensor.from_local(
                local, like.device_mesh, whole, shape=made.shape, stride=strides
            )
        if whole == placements:
            return made
        local = made._local_tensor
        self._summands[id(local)] = tensors.DTensor.from_local(local, like.device_mesh, placements)
        return local

    def for_optimizer(self, value: Any) -> Any:
        """Turns a filled template into live state: drops BLANKs, and rebuilds tagged objects."""
        if type(value) is dict:
            own = {key: self.for_optimizer(v) for key, v in value.items() if v is not BLANK}
            return compose(own, self._call.classes) if CLASS_KEY in own else own
        if type(value) in (list, tuple):
            return type(value)(map(self.for_optimizer, value))
        return self._summands.get(id(value), value)

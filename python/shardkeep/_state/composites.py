"""Saves and rebuilds composites: objects that hold tensors but are no dict, list or tuple.

Examples are a dataclass with a tensor field, a deque of tensors and a sparse tensor. Each is saved
as a map of its parts. If a load needs more than the parts to rebuild the object, the map also has a
`Composite` tag under `CLASS_KEY`. `_dispatch`, `basic_call` and the optimizer adapter call this
module.
"""

import argparse
import collections
import types
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from shardkeep._errors import CorruptError, Error, UnsupportedError
from shardkeep._extension import HAS_TORCH
from shardkeep._introspection import is_config
from shardkeep._state.markers import holds_live_parts
from shardkeep._values import user_classes
from shardkeep._values.codec import CLASS_KEY, Composite, Unrestorable

if HAS_TORCH:
    import torch

_COMPRESSED_ROWS = ("crow_indices", "col_indices", "values")
_COMPRESSED_COLUMNS = ("ccol_indices", "row_indices", "values")
# For each sparse layout, by name: the methods that return its parts.
_SPARSE = {
    "torch.sparse_coo": ("_indices", "_values"),
    "torch.sparse_csr": _COMPRESSED_ROWS,
    "torch.sparse_bsr": _COMPRESSED_ROWS,
    "torch.sparse_csc": _COMPRESSED_COLUMNS,
    "torch.sparse_bsc": _COMPRESSED_COLUMNS,
}
# The `Composite.kind` of a tensor subclass.
SUBCLASS_KIND = "tensor"
_QUANTIZED = ("torch.qint8", "torch.quint8", "torch.qint32")


def is_sparse_or_quantized(value: object) -> bool:
    """Whether `value` is a sparse or quantized tensor, which a load cannot fill in place."""
    return isinstance(value, torch.Tensor) and (value.is_quantized or str(value.layout) in _SPARSE)


def _tensor_parts(tensor: "torch.Tensor") -> dict[Any, Any]:
    """The dense tensors that make up a sparse or quantized tensor, and its tag."""
    tensor, shape = tensor.detach(), list(tensor.shape)
    if not tensor.is_quantized:
        layout = str(tensor.layout)
        parts = {name.lstrip("_"): getattr(tensor, name)() for name in _SPARSE[layout]}
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return parts | {CLASS_KEY: Composite("sparse", layout, [shape, coalesced])}
    if str(tensor.dtype) not in _QUANTIZED:
        raise UnsupportedError(f"a quantized tensor of {tensor.dtype} is not supported")
    if tensor.qscheme() == torch.per_tensor_affine:
        parts, details = {}, [tensor.q_scale(), tensor.q_zero_point()]
    else:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        parts = {"scales": scales, "zero_points": zero_points}
        details = [tensor.q_per_channel_axis()]
    tag = Composite("quantized", str(tensor.dtype), details)
    return {"integers": tensor.int_repr(), **parts, CLASS_KEY: tag}


def _sparse(tag: Composite, parts: Mapping[Any, Any]) -> "torch.Tensor":
    names = _SPARSE[tag.name]
    layout = getattr(torch, tag.name.removeprefix("torch."))
    shape, coalesced = tag.details
    given = [parts[name.lstrip("_")] for name in names]
    # Check the invariants, since an index out of range would later write out of bounds. Some
    # versions of torch warn unless the check is also switched on for the whole process.
    with torch.sparse.check_sparse_tensor_invariants():
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(
                given[0], given[1], shape, is_coalesced=coalesced, check_invariants=True
            )
        return torch.sparse_compressed_tensor(
            given[0], given[1], given[2], shape, layout=layout, check_invariants=True
        )


def _quantized(tag: Composite, parts: Mapping[Any, Any]) -> "torch.Tensor":
    if "scales" not in parts:
        return torch._make_per_tensor_quantized_tensor(parts["integers"], *tag.details)
    return torch._make_per_channel_quantized_tensor(
        parts["integers"], parts["scales"], parts["zero_points"], *tag.details
    )


def _own_entries(value: object) -> Any:
    """The mapping that holds the contents of a Namespace or a Mapping. None for other values."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    return value if isinstance(value, Mapping) and not is_config(value) else None


def numbered_parts(value: Any) -> dict[Any, Any] | None:
    """The items by position, and a tag, of a deque or of a dict whose keys a checkpoint lacks.

    A checkpoint's keys are strings and integers, so the tag carries other keys, such as tuples.
    None for any other value.
    """
    if type(value) is collections.deque:
        return dict(enumerate(value)) | {CLASS_KEY: Composite("deque", "", value.maxlen)}
    if type(value) is dict and not {*map(type, value)} <= {str, int}:
        return dict(enumerate(value.values())) | {CLASS_KEY: Composite("dict", "", list(value))}
    return None


def parts_of(value: Any, loads: bool) -> Any:
    """The map of parts of a value that may hold tensors. None if it is saved or replaced whole.

    With `loads` the map is a template, and has no tag, since the value may have been saved as a
    plain dict.
    """
    if type(value) in (dict, collections.deque):
        # A load replaces such a container whole, since the saved one may have other items.
        parts = None if loads else numbered_parts(value)
        if holds_live_parts(parts):
            raise UnsupportedError(
                "a load could not find the shards or the objects in it. Put them in a list, or in "
                "a dict whose keys are strings or integers"
            )
        return parts
    if (entries := _own_entries(value)) is not None:
        return entries
    if is_sparse_or_quantized(value):
        return None if loads else _tensor_parts(value)
    family = user_classes.family_of(value)
    if family not in ("dataclass", "namedtuple") or isinstance(value, Composite | Unrestorable):
        return None
    parts = user_classes.attributes_of(value)
    return (
        parts
        if loads
        else parts | {CLASS_KEY: Composite(family, user_classes.name_of(type(value)))}
    )


def compose(entries: dict[Any, Any], classes: user_classes.KnownClasses) -> Any:
    """Rebuilds the object that a loaded map stands for, by the map's tag.

    If the program lacks the object's class, the result is a plain dict or tuple. Without torch, a
    sparse or quantized tensor or a tensor subclass stays the map of its parts, with the tag.
    """
    tag = entries.get(CLASS_KEY)
    if not isinstance(tag, Composite):
        return entries
    parts = {key: part for key, part in entries.items() if key != CLASS_KEY}
    try:
        if tag.kind in user_classes.FAMILIES:
            return classes.make(tag.kind, tag.name, parts)
        if tag.kind == "deque":
            return collections.deque((parts[i] for i in range(len(parts))), tag.details)
        if tag.kind == "dict":
            return {key: parts[i] for i, key in enumerate(tag.details)}
        if tag.kind in ("sparse", "quantized", SUBCLASS_KIND) and not HAS_TORCH:
            return entries
        if tag.kind == "sparse":
            return _sparse(tag, parts)
        if tag.kind == "quantized":
            return _quantized(tag, parts)
        if tag.kind == SUBCLASS_KIND:
            whole = join_subclass(tag, parts, classes)
            return entries if whole is None else whole
    except Error:
        raise
    except Exception as error:
        raise CorruptError(f"its parts make no {tag.name or tag.kind!r}: {error!r}") from error
    raise UnsupportedError(f"it is of the kind {tag.kind!r}, which this release does not know")


def refill(old: Any, new: Any) -> Any:
    """Returns what replaces the state's value `old`, now that `new` has been loaded for it.

    Where possible that is `old` itself with the new contents, since the program may refer to it.
    """
    are_packed = is_sparse_or_quantized(old) and is_sparse_or_quantized(new)
    if are_packed and (old.layout, old.dtype) == (new.layout, new.dtype):
        if old.shape != new.shape:
            return new.to(old.device)
        with torch.no_grad():
            if not old.is_quantized:
                old.resize_as_sparse_(new)
            return old.copy_(new)
    own = _own_entries(old)
    if own is not None and own is new:
        return old
    if type(old) is dict or not isinstance(own, MutableMapping) or type(new) is not dict:
        return user_classes.adopt(old, new)
    own.clear()
    for key, value in new.items():
        own[key] = value
    return old


def unflatten(kind: Any, parts: Mapping[str, Any], context: Any, shape: Sequence[int]) -> Any:
    """Builds a tensor of the subclass `kind` from what its `__tensor_flatten__` gave."""
    strides = torch.empty(shape, device="meta").stride()
    return kind.__tensor_unflatten__(dict(parts), context, torch.Size(shape), strides)


def tensor_class_of(tag: Composite, classes: user_classes.KnownClasses) -> Any:
    """The tensor subclass that `tag` names, or None if the program has no such class."""
    kind = classes.find(tag.name)
    is_fit = kind and issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")
    return kind if is_fit else None


def join_subclass(
    tag: Composite, parts: Mapping[str, Any], classes: user_classes.KnownClasses
) -> Any:
    """Rebuilds a whole tensor subclass from its loaded parts.

    None if the program lacks the class, or if the tensor was saved sharded.
    """
    kind = tensor_class_of(tag, classes)
    if kind is None or tag.details["sharded"] is not None:
        return None
    return unflatten(kind, parts, tag.details["context"], tag.details["shape"])

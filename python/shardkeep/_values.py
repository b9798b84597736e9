"""Plain values of Python's own types, each as a name and parts. docs/format.md lists them."""

import argparse
import collections
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch

from shardkeep._errors import ArgumentError, CorruptError, UnsupportedError
from shardkeep._kinds import is_instance, loaded, type_name

_PICKLE = "pickle"
# What a defaultdict may make its values with.
_FACTORIES: dict[str, Any] = {
    getattr(kind, "__name__", "None"): kind
    for kind in (None, bool, int, float, str, bytes, list, tuple, set, dict)
} | {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict)}


@dataclass(frozen=True)
class Opaque:
    """What `read` gives for an object of another tool's pickle that it does not know."""

    description: str


class _Unfit(Exception):
    """The value is of a known type, and yet cannot be taken apart."""


class _Codec(NamedTuple):
    name: str
    kind: type
    parts: Callable[[Any], Sequence[Any]]
    make: Callable[..., Any]


def _pairs(mapping: Any) -> list[Any]:
    return [list(mapping.items())]


def _members(members: Any) -> list[Any]:
    # Ranks iterate over an equal set in different orders.
    return [sorted(members, key=repr)]


def _defaultdict_parts(mapping: Any) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return [name, *_pairs(mapping)]
    raise _Unfit(f"a defaultdict of {mapping.default_factory!r}")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"this release of torch has no dtype {name!r}")
    return dtype


def _numpy_parts(value: Any) -> list[Any]:
    if value.dtype.hasobject:
        raise _Unfit(f"a NumPy array of dtype {value.dtype}")
    description = import_module("numpy.lib.format").dtype_to_descr(value.dtype)
    # The extension takes a memoryview for bytes, and reads a large one where it is.
    in_place = value.ndim > 0 and value.nbytes > 0 and value.flags.c_contiguous
    data = value.reshape(-1).view("u1").data if in_place else value.tobytes()
    return [description, value.shape, data]


def _writable(data: object) -> bytearray:
    """The extension gives a bytearray of their own to the types that can keep it."""
    if not isinstance(data, bytes | bytearray):
        raise ValueError("its contents are not bytes")
    return data if isinstance(data, bytearray) else bytearray(data)


def _numpy_array(description: Any, shape: Any, data: object) -> Any:
    dtype = import_module("numpy.lib.format").descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("its elements are not plain bytes")
    return sys.modules["numpy"].ndarray(shape, dtype, buffer=_writable(data))


_CODECS = [
    _Codec("dict", dict, _pairs, dict),
    _Codec("set", set, _members, set),
    _Codec("frozenset", frozenset, _members, frozenset),
    _Codec("complex", complex, lambda z: [z.real, z.imag], complex),
    _Codec("bytearray", bytearray, lambda data: [bytes(data)], _writable),
    _Codec("BytesIO", io.BytesIO, lambda stream: [stream.getvalue()], io.BytesIO),
    _Codec("opaque", Opaque, lambda opaque: [opaque.description], Opaque),
    _Codec("range", range, lambda r: [r.start, r.stop, r.step], range),
    _Codec("OrderedDict", collections.OrderedDict, _pairs, collections.OrderedDict),
    _Codec("Counter", collections.Counter, _pairs, lambda items: collections.Counter(dict(items))),
    _Codec(
        "defaultdict",
        collections.defaultdict,
        _defaultdict_parts,
        lambda factory, items: collections.defaultdict(_FACTORIES[factory], items),
    ),
    _Codec("deque", collections.deque, lambda d: [list(d), d.maxlen], collections.deque),
    _Codec("Path", pathlib.PosixPath, lambda path: [str(path)], pathlib.Path),
    _Codec("PurePath", pathlib.PurePosixPath, lambda path: [str(path)], pathlib.PurePath),
    _Codec("Namespace", argparse.Namespace, lambda n: [vars(n)], lambda n: argparse.Namespace(**n)),
    _Codec(
        "SimpleNamespace",
        types.SimpleNamespace,
        lambda n: [vars(n)],
        lambda n: types.SimpleNamespace(**n),
    ),
    _Codec("torch.Size", torch.Size, lambda size: [list(size)], torch.Size),
    _Codec("torch.dtype", torch.dtype, lambda d: [str(d).removeprefix("torch.")], dtype_named),
    _Codec("torch.device", torch.device, lambda device: [str(device)], torch.device),
]
_BY_KIND = {codec.kind: codec for codec in _CODECS}
_MAKERS: dict[str, Callable[..., Any]] = {codec.name: codec.make for codec in _CODECS} | {
    "numpy.ndarray": _numpy_array,
    "numpy.scalar": lambda *parts: _numpy_array(*parts)[()],
}


def _take_apart(value: Any) -> tuple[str, Sequence[Any]]:
    if codec := _BY_KIND.get(type(value)):
        return codec.name, codec.parts(value)
    if type(value) is loaded("numpy", "ndarray"):
        return "numpy.ndarray", _numpy_parts(value)
    if is_instance(value, "numpy", "generic"):
        return "numpy.scalar", _numpy_parts(value)
    if isinstance(value, torch.Tensor):
        raise _Unfit("a tensor in anything but lists, tuples and maps with string or integer keys")
    raise _Unfit(f"a value of type {type_name(value)}")


def encode(value: Any, allow_pickle: bool) -> tuple[str, Sequence[Any]]:
    try:
        return _take_apart(value)
    except _Unfit as unfit:
        if not allow_pickle:
            raise ArgumentError(
                f"{unfit} cannot be saved. Convert it to plain values, give it state_dict and "
                "load_state_dict, or pass allow_pickle=True to both the save and the load"
            ) from None
    return _PICKLE, [pickle.dumps(value)]


def decode(name: str, parts: Sequence[Any], allow_pickle: bool) -> Any:
    if name == _PICKLE:
        if not allow_pickle:
            raise ArgumentError(
                "it was saved with pickle, which can run any code when it is loaded. If you trust "
                "the checkpoint, pass allow_pickle=True"
            )
        return pickle.loads(parts[0])
    if name not in _MAKERS:
        raise UnsupportedError(f"it is of the type {name!r}, which this release does not know")
    try:
        return _MAKERS[name](*parts)
    except (TypeError, ValueError, LookupError, OverflowError, RuntimeError) as error:
        if isinstance(error, UnsupportedError):
            raise
        raise CorruptError(f"it is no valid {name}: {error!r}") from error


def entries_of(value: object) -> Any:
    """The mapping with the entries of a value that may hold tensors, or None."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    return value if isinstance(value, Mapping) else None


def refill(old: Any, entries: dict[Any, Any]) -> Any:
    """What takes the place of `old`, if a dict was saved there. Another mapping keeps its type."""
    own = entries_of(old)
    if type(old) is dict or not isinstance(own, MutableMapping):
        return entries
    own.clear()
    for key, value in entries.items():
        own[key] = value
    return old

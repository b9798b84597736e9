"""Encodes plain values, such as sets, dates and NumPy arrays, without pickle.

A value becomes the name of its type and a list of simpler parts: 1+2j becomes ("complex", [1.0,
2.0]). The extension handles None, numbers, strings, bytes, lists, tuples and ordinary dicts itself,
and calls a `ValueCodec` for the rest. To support another type, add a row to `_CODECS` and to the
list in docs/format.md.
"""

import argparse
import collections
import datetime
import decimal
import fractions
import io
import pathlib
import pickle
import sys
import types
import uuid
import zoneinfo
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from shardkeep._errors import ArgumentError, CorruptError, Error, MismatchError, UnsupportedError
from shardkeep._extension import HAS_TORCH
from shardkeep._introspection import if_imported, is_config, is_dtensor, is_instance, type_name
from shardkeep._values.omegaconf_configs import config_from, container_of, resolver_calls
from shardkeep._values.user_classes import FAMILIES, KnownClasses, from_pickled, take_apart

if HAS_TORCH:
    import torch

_PICKLE = "pickle"
_OPAQUE = "opaque"
_OMEGACONF = "OmegaConf"
# The key of the `Composite` tag, in the map of an object's parts.
CLASS_KEY = "__class__"
# The default factories that a saved defaultdict may have, by name.
_FACTORIES: dict[str, Any] = {
    getattr(kind, "__name__", "None"): kind
    for kind in (None, bool, int, float, str, bytes, list, tuple, set, dict)
} | {kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict)}


class _Unpickler(pickle.Unpickler):
    """Finds the one class of this package that release 0.1.0 could pickle, inside an RngState."""

    def find_class(self, module: str, name: str) -> Any:
        moved = {"shardkeep._objects": "shardkeep._adapters.generators"}
        return super().find_class(moved.get(module, module), name)


@dataclass(frozen=True)
class Opaque:
    """What `read` returns for a pickled object in another tool's file that it cannot rebuild.

    Rebuilding the object would run its class's code, which Shardkeep never does for such files.
    Where torch is not installed, an Opaque also stands for a torch.dtype or a torch.device.

    Attributes:
        description: What the pickle names, such as the object's class.
    """

    description: str


@dataclass(frozen=True)
class Composite:
    """The tag that says which object a saved map of parts stands for.

    `kind` is a family such as "dataclass" or "sparse", `name` is the class, layout or dtype, and
    `details` is whatever else that kind needs. docs/format.md lists the kinds.
    """

    kind: str
    name: str
    details: Any = None


@dataclass(frozen=True)
class Unrestorable:
    """Wraps a live object, such as a generator, that lies inside an optimizer's state.

    A fresh optimizer has no such object for a load to fill, so only pickle can save it.
    """

    value: Any


class _CannotEncode(Exception):
    """Raised for a value that only pickle could save. The message describes the value."""


class _Codec(NamedTuple):
    """One type's encoding: `parts(value)` takes a value apart, and `make(*parts)` rebuilds it."""

    name: str
    kind: type
    parts: Callable[[Any], Sequence[Any]]
    make: Callable[..., Any]


def _pairs(mapping: Any) -> list[Any]:
    return [list(mapping.items())]


def _members(members: Any) -> list[Any]:
    # Sort, because ranks iterate over equal sets in different orders, and must save equal bytes.
    return [sorted(members, key=repr)]


def _defaultdict_parts(mapping: Any) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if mapping.default_factory is factory:
            return [name, *_pairs(mapping)]
    raise _CannotEncode(f"a defaultdict of {mapping.default_factory!r}")


def dtype_named(name: str) -> "torch.dtype":
    """The torch dtype with a saved name, such as "bfloat16"."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UnsupportedError(f"this release of torch has no dtype {name!r}")
    return dtype


def _numpy_parts(value: Any) -> list[Any]:
    if value.dtype.hasobject:
        raise _CannotEncode(f"a NumPy array of dtype {value.dtype}")
    description = import_module("numpy.lib.format").dtype_to_descr(value.dtype)
    # Avoid copying the array: the extension saves a memoryview as bytes, and reads a large one in
    # place.
    in_place = value.ndim > 0 and value.nbytes > 0 and value.flags.c_contiguous
    data = value.reshape(-1).view("u1").data if in_place else value.tobytes()
    return [description, value.shape, data]


def _writable(data: object) -> bytearray:
    """Loaded bytes as a bytearray. The extension may already have made one, to spare a copy."""
    if not isinstance(data, bytes | bytearray):
        raise ValueError("its contents are not bytes")
    return data if isinstance(data, bytearray) else bytearray(data)


def _numpy_array(description: Any, shape: Any, data: object) -> Any:
    dtype = import_module("numpy.lib.format").descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("its elements are not plain bytes")
    return sys.modules["numpy"].ndarray(shape, dtype, buffer=_writable(data))


def _time_parts(moment: Any) -> list[Any]:
    zone = moment.tzinfo
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key is not None:
        return [moment.replace(tzinfo=None).isoformat(), moment.fold, zone.key]
    if zone is not None and moment.utcoffset() is None:
        raise _CannotEncode(f"a time in the zone {zone!r}")
    return [moment.isoformat(), moment.fold, None]


def _time_codec(kind: Any) -> _Codec:
    def make(text: str, fold: int, zone: str | None) -> Any:
        moment = kind.fromisoformat(text).replace(fold=fold)
        return moment if zone is None else moment.replace(tzinfo=zoneinfo.ZoneInfo(zone))

    return _Codec(kind.__name__, kind, _time_parts, make)


_CODECS = [
    _Codec("dict", dict, _pairs, dict),
    _Codec("set", set, _members, set),
    _Codec("frozenset", frozenset, _members, frozenset),
    _Codec("complex", complex, lambda z: [z.real, z.imag], complex),
    _Codec("bytearray", bytearray, lambda data: [bytes(data)], _writable),
    _Codec("BytesIO", io.BytesIO, lambda stream: [stream.getvalue()], io.BytesIO),
    _Codec(_OPAQUE, Opaque, lambda opaque: [opaque.description], Opaque),
    _Codec("class", Composite, lambda c: [c.kind, c.name, c.details], Composite),
    _Codec("slice", slice, lambda s: [s.start, s.stop, s.step], slice),
    _time_codec(datetime.datetime),
    _time_codec(datetime.time),
    _Codec("date", datetime.date, lambda date: [date.isoformat()], datetime.date.fromisoformat),
    _Codec(
        "timedelta",
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        datetime.timedelta,
    ),
    _Codec("Decimal", decimal.Decimal, lambda number: [str(number)], decimal.Decimal),
    _Codec(
        "Fraction",
        fractions.Fraction,
        lambda ratio: ratio.as_integer_ratio(),
        # Insist on two parts. Given one, Fraction would parse text, and a huge exponent in a
        # damaged file could take any amount of time.
        lambda numerator, denominator: fractions.Fraction(numerator, denominator),
    ),
    _Codec("UUID", uuid.UUID, lambda value: [str(value)], uuid.UUID),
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
]
if HAS_TORCH:
    _CODECS += [
        _Codec("torch.Size", torch.Size, lambda size: [list(size)], torch.Size),
        _Codec("torch.dtype", torch.dtype, lambda d: [str(d).removeprefix("torch.")], dtype_named),
        _Codec("torch.device", torch.device, lambda device: [str(device)], torch.device),
    ]
_BY_KIND = {codec.kind: codec for codec in _CODECS}
_MAKERS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _numpy_array,
    "numpy.scalar": lambda *parts: _numpy_array(*parts)[()],
    # What stands for torch's types where `_CODECS` lacks them.
    "torch.Size": tuple,
    "torch.dtype": lambda name: Opaque(f"torch.{name}"),
    "torch.device": lambda name: Opaque(f"torch.device({name!r})"),
}
_MAKERS.update((codec.name, codec.make) for codec in _CODECS)


def _take_apart(value: Any) -> tuple[str, Sequence[Any]]:
    """The type name and the parts of a plain value."""
    if isinstance(value, Unrestorable):
        raise _CannotEncode(f"in an optimizer, a {type_name(value.value)}")
    if codec := _BY_KIND.get(type(value)):
        return codec.name, codec.parts(value)
    if type(value) is if_imported("numpy", "ndarray"):
        return "numpy.ndarray", _numpy_parts(value)
    if is_instance(value, "numpy", "generic"):
        return "numpy.scalar", _numpy_parts(value)
    if isinstance(value, torch.Tensor):
        raise _CannotEncode("a tensor in a container of this kind")
    if is_config(value):
        return _OMEGACONF, [container_of(value)]
    if own := take_apart(value):
        return own
    raise _CannotEncode(f"a value of type {type_name(value)}")


def _make(name: str, parts: Sequence[Any], classes: KnownClasses) -> Any:
    """Rebuilds a value from its type name and parts."""
    # For an object from another tool's pickle, the parts are its class and its contents.
    if name == _OPAQUE and len(parts) > 1:
        kind = classes.find_pickled(parts[0])
        return Opaque(parts[0]) if kind is None else from_pickled(kind, *parts[1:])
    if name in FAMILIES:
        return classes.make(name, *parts)
    if name not in _MAKERS:
        raise UnsupportedError(f"it is of the type {name!r}, which this release does not know")
    return _MAKERS[name](*parts)


class _Pickler(pickle.Pickler):
    """A pickler that notices a sharded DTensor, of which it can pickle only this rank's shard."""

    has_shards = False

    def reducer_override(self, value: Any) -> Any:
        if is_dtensor(value) and not all(each.is_replicate() for each in value.placements):
            self.has_shards = True
        return NotImplemented


class ValueCodec:
    """Encodes and decodes the plain values of one call. The extension has it as `call.values`."""

    def __init__(self, allow_pickle: bool, classes: KnownClasses, rank: str) -> None:
        """`rank` is a text such as "rank 1 of 4", which marks a pickle that holds shards."""
        self._allow_pickle = allow_pickle
        self._classes = classes
        self._rank = rank
        self._trusted_calls: set[str] = set()

    def meet(self, value: Any) -> None:
        """Records a value of the state that is loaded into, as something the program trusts.

        A saved value may then have its class, or make the same calls of OmegaConf resolvers.
        """
        self._classes.meet(value)
        if is_config(value) and value._get_parent() is None:
            self._trusted_calls |= resolver_calls(container_of(value))

    def encode(self, value: Any) -> tuple[str, Sequence[Any]]:
        """The type name and the parts of `value`. Falls back on pickle if that is allowed."""
        try:
            return _take_apart(value)
        except _CannotEncode as unfit:
            if not self._allow_pickle:
                methods = "give it state_dict and load_state_dict, "
                raise ArgumentError(
                    f"{unfit} cannot be saved. Convert it to plain values, "
                    f"{'' if isinstance(value, Unrestorable) else methods}"
                    "or pass allow_pickle=True to both the save and the load"
                ) from None
        pickler = _Pickler(stream := io.BytesIO())
        pickler.dump(value.value if isinstance(value, Unrestorable) else value)
        return _PICKLE, [stream.getvalue(), *[self._rank] * pickler.has_shards]

    def vet(self, name: str, about: str, parts: int) -> None:
        """Refuses a pickled or opaque value that cannot be loaded, before anything changes.

        `name` is the value's type name, and `parts` its number of parts. `about` is the class of an
        opaque value, or the rank that saved a pickle with shards.
        """
        if name == _PICKLE and not self._allow_pickle:
            raise ArgumentError(
                "it was saved with pickle, which can run any code when it is loaded. If you trust "
                "the checkpoint, pass allow_pickle=True"
            )
        if name == _PICKLE and about not in ("", self._rank):
            raise MismatchError(
                "it is a pickle with one rank's shards of a DTensor in it, so only the same ranks "
                "can load it. Leave it out with `drop`"
            )
        if name == _OPAQUE and (parts == 1 or self._classes.find_pickled(about) is None):
            raise UnsupportedError(
                f"it is a pickled {about!r}, which cannot be made without running code. Leave it "
                "out with `drop`, or import its class if that is a dataclass, an enum or a named "
                "tuple"
            )

    def decode(self, name: str, parts: Sequence[Any]) -> Any:
        """Rebuilds the value that `encode` took apart."""
        if name == _PICKLE:
            self.vet(name, parts[1] if parts[1:] else "", len(parts))
            return _Unpickler(io.BytesIO(parts[0])).load()
        try:
            if name == _OMEGACONF:
                trusted = None if self._allow_pickle else self._trusted_calls
                return config_from(parts[0], trusted)
            return _make(name, parts, self._classes)
        except Error:
            raise
        except Exception as error:
            if name == _OPAQUE or name in FAMILIES:
                raise MismatchError(f"it does not fit the program's class: {error!r}") from error
            raise CorruptError(f"it is no valid {name}: {error!r}") from error

"""Saves values of the program's own classes, without pickle.

There are four families: dataclasses, enums, named tuples and simple subclasses of built-in types. A
checkpoint names a value's class, and a load looks that name up only among the classes that the
program already has, so it never imports anything. If the class is not there, a plain substitute is
loaded, such as a dict for a dataclass. `codec` and `_state.composites` call this module.
"""

import dataclasses
import enum
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

# A simple subclass derives from one of these. It is saved as a value of that base, plus its
# attributes.
_BASES = (str, bytes, int, float, list, tuple, dict, set, frozenset)


def name_of(kind: type) -> str:
    """The name under which a class is saved, such as "train.config:Config"."""
    return f"{kind.__module__}:{kind.__qualname__}"


def _family_of(kind: type) -> str | None:
    """The family of a class, or None if its instances cannot be saved without pickle."""
    if issubclass(kind, enum.Enum):
        return "enum"
    # A `__del__` would run the class's code on data from a file, when the instance is dropped.
    if hasattr(kind, "__del__"):
        return None
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple"
    if issubclass(kind, _BASES):
        is_plain = all(base in (*_BASES, object) or _is_python(base) for base in kind.__mro__)
        return "subclass" if is_plain and kind not in _BASES else None
    return "dataclass" if dataclasses.is_dataclass(kind) and _has_no_native_base(kind) else None


def _is_python(kind: type) -> bool:
    """Whether `kind` is written in Python, so that it keeps all its state in attributes."""
    heap_type, immutable_type = 1 << 9, 1 << 8
    has_native_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return kind.__flags__ & (heap_type | immutable_type) == heap_type and not has_native_new


def _has_no_native_base(kind: type) -> bool:
    return all(_is_python(base) or base.__name__ == "Generic" for base in kind.__mro__[:-1])


def family_of(value: object) -> str | None:
    """ "dataclass", "enum", "namedtuple" or "subclass". None for a value of any other class."""
    return _family_of(type(value))


def _base_of(kind: type) -> Any:
    return next(base for base in _BASES if issubclass(kind, base))


def attributes_of(value: Any) -> dict[str, Any]:
    """The attributes in `value`'s `__dict__` and slots, or the fields of a named tuple."""
    if family_of(value) == "namedtuple":
        return dict(zip(value._fields, value, strict=True))
    # Bypass `__getattr__`, which some dict subclasses answer for any name. Others are their own
    # `__dict__`, and so have items but no attributes.
    own = object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}
    found = {} if own is value else dict(own)
    found.pop("__orig_class__", None)
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot).__name__ == "member_descriptor" and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _with_attributes(value: Any, attributes: Mapping[str, Any]) -> Any:
    """Sets attributes on `value` and returns it. Bypasses `__setattr__` and properties."""
    for name, attribute in attributes.items():
        if name.startswith("__") and name.endswith("__"):
            continue
        slot: Any = getattr(type(value), name, None)
        if type(slot).__name__ == "member_descriptor":
            slot.__set__(value, attribute)
        elif type(value).__dictoffset__:
            object.__getattribute__(value, "__dict__")[name] = attribute
    return value


def copy_with(value: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of a dataclass or a named tuple, with other values for some fields."""
    return _MAKERS[str(family_of(value))](type(value), attributes_of(value) | dict(fields))


def take_apart(value: Any) -> tuple[str, list[Any]] | None:
    """The family and the parts of `value`, with its class's name first. None without a family."""
    kind = type(value)
    family = _family_of(kind)
    if family == "enum":
        member = value.name if value.name in kind.__members__ else None
        return family, [name_of(kind), member, value.value]
    if family == "subclass":
        base = _base_of(kind)
        # Call str's own method, since a subclass may override `__str__` to show other text.
        plain = str.__str__(value) if base is str else base(value)
        is_own_dict = base is dict and kind.__dictoffset__ and vars(value) is value
        return family, [name_of(kind), plain, None if is_own_dict else attributes_of(value)]
    return None if family is None else (family, [name_of(kind), attributes_of(value)])


def _dataclass(kind: Any, attributes: Mapping[str, Any]) -> Any:
    """Makes a dataclass without `__init__`. A field added since the save gets its default."""
    value = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name not in attributes and field.default is not dataclasses.MISSING:
            _with_attributes(value, {field.name: field.default})
        elif field.name not in attributes and field.default_factory is not dataclasses.MISSING:
            _with_attributes(value, {field.name: field.default_factory()})
    return _with_attributes(value, attributes)


def _namedtuple(kind: Any, fields: Mapping[str, Any]) -> Any:
    given = getattr(kind, "_field_defaults", {}) | dict(fields)
    if given.keys() != set(kind._fields):
        raise LookupError(f"it was saved with the fields {list(fields)}, and has {kind._fields}")
    return tuple.__new__(kind, [given[name] for name in kind._fields])


def _enum(kind: Any, member: str | None, value: Any) -> Any:
    return kind[member] if member in kind.__members__ else kind(value)


def _subclass(kind: Any, plain: Any, attributes: Mapping[str, Any] | None) -> Any:
    """Makes a simple subclass without its `__init__`.

    None for `attributes` means a dict that is its own `__dict__`.
    """
    base = _base_of(kind)
    value = base.__new__(kind, plain)
    if base in (list, dict, set):
        base.__init__(value, plain)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    return _with_attributes(value, attributes or {})


_MAKERS: dict[str, Any] = {
    "dataclass": _dataclass,
    "namedtuple": _namedtuple,
    "enum": _enum,
    "subclass": _subclass,
}
FAMILIES = _MAKERS.keys()


def _plain_substitute(family: str, parts: Sequence[Any]) -> Any:
    """The plain value that is loaded when the program lacks the saved class."""
    if family == "namedtuple":
        return tuple(parts[0].values())
    return parts[1] if family == "enum" else parts[0]


class KnownClasses:
    """The classes of which one call may make instances."""

    def __init__(self) -> None:
        self._met: dict[str, type] = {}

    def meet(self, value: object) -> None:
        """Adds the class of a value in the state, which may be local to a function."""
        self._met.setdefault(name_of(type(value)), type(value))

    def find(self, name: str) -> Any:
        """The class with a saved name, or None if the program does not have it.

        The search imports nothing, and does not call a module's `__getattr__`.
        """
        if name in self._met:
            return self._met[name]
        module, _, qualified = name.partition(":")
        found = sys.modules.get(module)
        for step in qualified.split("."):
            found = getattr(found, "__dict__", {}).get(step)
        return found if isinstance(found, type) else None

    def make(self, family: str, name: str, *parts: Any) -> Any:
        """Rebuilds a value that `take_apart` saved, or its plain substitute."""
        kind = self.find(name)
        if kind is None or _family_of(kind) != family:
            return _plain_substitute(family, parts)
        return _MAKERS[family](kind, *parts)

    def find_pickled(self, dotted: str) -> Any:
        """The class that another tool's pickle names, such as "train.Config".

        None if the program lacks the class, or if unpickling it would need the class's own code.
        """
        steps = dotted.split(".")
        names = (f"{'.'.join(steps[:i])}:{'.'.join(steps[i:])}" for i in range(1, len(steps)))
        kind = next(filter(None, map(self.find, names)), None)
        if kind is None or (family := _family_of(kind)) is None:
            return None
        if family in ("enum", "namedtuple"):
            return kind
        hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
        custom = [vars(b)[h] for b in kind.__mro__ if _is_python(b) for h in hooks if h in vars(b)]
        return kind if all(hook.__module__ == "dataclasses" for hook in custom) else None


def from_pickled(kind: Any, arguments: Any, state: Any, items: Any, pairs: Any) -> Any:
    """Makes an instance of a class from `find_pickled`, without running the class's code.

    The other arguments are what the pickle has: the constructor's arguments, the state for
    `__setstate__`, the items of a list, and the pairs of a dict.
    """
    family = _family_of(kind)
    if family == "enum":
        return kind(*arguments)
    if family == "namedtuple":
        # Pickle's protocol 1 passes all the fields as one tuple.
        values = arguments if len(arguments) == len(kind._fields) else arguments[0]
        return _namedtuple(kind, dict(zip(kind._fields, values, strict=True)))
    # A class with slots is pickled as (attributes, slots), and a frozen dataclass with slots as a
    # list of its fields.
    if isinstance(state, tuple):
        state = (state[0] or {}) | state[1]
    elif isinstance(state, list):
        state = dict(zip((field.name for field in dataclasses.fields(kind)), state, strict=True))
    if family == "dataclass":
        return _dataclass(kind, state or {})
    return _subclass(kind, arguments[0] if arguments else pairs or items, state or {})


def adopt(old: Any, new: Any) -> Any:
    """Returns what replaces the state's value `old`, now that `new` has been loaded for it.

    A plain substitute gets the class of `old`: for example, a loaded dict fills the dataclass that
    the state has in its place.
    """
    kind, family = type(old), family_of(old)
    if family == "dataclass" and (type(new) is dict or family_of(new) == family):
        own = attributes_of(old)
        given = new if type(new) is dict else attributes_of(new)
        given = {k: v if own.get(k) is v else adopt(own.get(k), v) for k, v in given.items()}
        if kind.__dataclass_params__.frozen and type(new) is not dict:
            return _dataclass(kind, own | given)
        # Update the dataclass in place, since the trainer may hold a reference to it.
        return _with_attributes(old, given)
    if family == "namedtuple" and type(new) is dict:
        return _namedtuple(kind, attributes_of(old) | new)
    if family == "namedtuple" and type(new) is tuple and len(new) == len(old):
        return tuple.__new__(kind, map(adopt, old, new))
    if family == "subclass" and type(new) is kind and isinstance(old, dict):
        dict.clear(old)
        dict.update(old, new)
        return _with_attributes(old, attributes_of(new))
    if family == "enum" and not isinstance(new, enum.Enum):
        return next((member for member in kind if member.value == new), new)
    return new

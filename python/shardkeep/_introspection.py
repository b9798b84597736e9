"""Telling what an object is, without importing what the program has not."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

# Most leaves are of these types, and need no closer look.
SCALARS = frozenset((type(None), bool, int, float, str))


def if_imported(module: str, name: str) -> Any:
    """An attribute of a module, or None if that has not been imported."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: object, module: str, name: str) -> bool:
    kind = if_imported(module, name)
    return kind is not None and isinstance(value, kind)


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_of(value: Any) -> Any:
    """This rank's tensor of a DTensor. Any other value is returned as it is."""
    return value._local_tensor if is_dtensor(value) else value


def is_config(value: object) -> bool:
    return is_instance(value, "omegaconf", "Container")


def is_stateful(value: object) -> bool:
    """Whether it has state_dict and load_state_dict. A mapping's `__getattr__` is not asked."""
    if isinstance(value, type) or is_config(value):
        return False
    get: Any = inspect.getattr_static if isinstance(value, Mapping) else getattr
    return all(callable(get(value, name, None)) for name in ("state_dict", "load_state_dict"))


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def dotted(*names: object) -> str:
    return ".".join(str(name) for name in names if name != "")


def leaves(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """What lies in nested mappings, lists and tuples, with its dotted name."""
    # To read an item of a config would resolve its interpolations.
    if isinstance(value, Mapping | list | tuple) and not is_config(value):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, dotted(name, key))
    else:
        yield name, value

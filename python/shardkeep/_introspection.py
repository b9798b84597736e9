"""Helpers that tell what an object is, and walk nested containers. The whole package uses them.

None of them imports a library. If the program has not imported omegaconf, for example, no object
can be one of omegaconf's, so Shardkeep need not import it to find out.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

# Most leaves of a state have one of these types, so callers test for them first, for speed.
SCALARS = frozenset((type(None), bool, int, float, str))


def if_imported(module: str, name: str) -> Any:
    """The attribute `name` of `module`, or None if the program has not imported that module."""
    return getattr(sys.modules.get(module), name, None)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class given by name. False if the class's module is not imported."""
    kind = if_imported(module, name)
    return kind is not None and isinstance(value, kind)


def is_dtensor(value: object) -> bool:
    # This is `is_instance` written out, because it is called many times for each tensor.
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(value: Any) -> Any:
    """This rank's local tensor if `value` is a DTensor, and otherwise `value` itself."""
    return value._local_tensor if is_dtensor(value) else value


def is_config(value: object) -> bool:
    """Whether `value` is an OmegaConf config."""
    return is_instance(value, "omegaconf", "Container")


def is_stateful(value: object) -> bool:
    """Whether `value` has the methods state_dict and load_state_dict.

    A mapping's `__getattr__` is not asked, because some mappings answer for any attribute.
    """
    if type(value) is dict or isinstance(value, type) or is_config(value):
        return False
    get: Any = inspect.getattr_static if isinstance(value, Mapping) else getattr
    return all(callable(get(value, name, None)) for name in ("state_dict", "load_state_dict"))


def type_name(value: object) -> str:
    """The name of `value`'s class for an error message, such as "collections.deque"."""
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def dotted(*names: object) -> str:
    """Joins names with dots and skips empty ones: dotted("", "layers", 0) is "layers.0"."""
    return ".".join([str(name) for name in names if name != ""])


def leaves(value: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value in nested mappings, lists and tuples, with its dotted name."""
    # An OmegaConf config is one leaf, because reading its items would resolve interpolations.
    if isinstance(value, Mapping | list | tuple) and not is_config(value):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, dotted(name, key))
    else:
        yield name, value

"""Looks through the wrappers that Lightning, Fabric and Accelerate put around live objects.

`_dispatch` and the adapters call this, so that a wrapped model, optimizer or scheduler is saved
like a bare one.
"""

from typing import Any

# For each wrapper class, by name, the attribute that holds the wrapped object. These wrappers only
# pass the object's state through, or put it into the framework's own layout.
_INNER = {
    "_FabricModule": "_forward_module",
    "_FabricOptimizer": "_optimizer",
    "LightningOptimizer": "_optimizer",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """An optimizer's `param_groups`. Some wrappers have them only on the optimizer within."""
    groups: list[dict[str, Any]] = (
        optimizer if hasattr(optimizer, "param_groups") else optimizer.optimizer
    ).param_groups
    return groups


def strip_framework(value: Any) -> Any:
    """The object inside any framework wrappers, or `value` itself if it has none."""
    for kind in type(value).__mro__:
        if kind.__name__ in _INNER and not isinstance(value, type):
            return strip_framework(getattr(value, _INNER[kind.__name__]))
    return value

"""The wrappers that frameworks put around a model, an optimizer or a scheduler."""

from typing import Any

# By the name of the wrapper's class, the attribute that has the object. Each only passes its state
# through, or puts it into the framework's own layout.
_INNER = {
    "_FabricModule": "_forward_module",
    "_FabricOptimizer": "_optimizer",
    "LightningOptimizer": "_optimizer",
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
}


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Its `param_groups`. Some wrappers leave those to the optimizer within."""
    groups: list[dict[str, Any]] = (
        optimizer if hasattr(optimizer, "param_groups") else optimizer.optimizer
    ).param_groups
    return groups


def strip_framework(value: Any) -> Any:
    for kind in type(value).__mro__:
        if kind.__name__ in _INNER and not isinstance(value, type):
            return strip_framework(getattr(value, _INNER[kind.__name__]))
    return value

"""Finds what a planner, reader, writer or stager does differently from DCP's own class.

Shardkeep calls only some of the methods of these objects. An object that overrides another method
is refused, because its code would never run.
"""

import inspect
from collections.abc import Collection, Sequence
from types import FunctionType
from typing import Any

import shardkeep as sk
from shardkeep._introspection import type_name


def refusal(argument: str, reason: str) -> sk.Error:
    return sk.UnsupportedError(f"`{argument}` cannot be honoured: {reason}")


def overrides(value: Any, base: type) -> list[str]:
    """The methods and properties of `base` that `value` or its class has replaced."""
    members = {name: inspect.getattr_static(base, name) for name in dir(base)}
    return [
        name
        for name, member in members.items()
        if not name.startswith("__")
        and isinstance(member, FunctionType | classmethod | staticmethod | property)
        and inspect.getattr_static(value, name, member) is not member
    ]


def check(argument: str, value: Any, kinds: Sequence[Any], honoured: Collection[str] = ()) -> Any:
    """Returns the first of `kinds` that `value` derives from, or refuses `value`.

    `honoured` lists the methods that `value` may override. A kind is None if torch lacks it.
    """
    known = [kind for kind in kinds if kind is not None]
    base = next((kind for kind in known if kind in type(value).__mro__), None)
    refused = [name for name in overrides(value, base or known[-1]) if name not in honoured]
    reasons = [f"it is a {type_name(value)}"]
    if base is None:
        reasons.append(f"and not a {known[-1].__name__}")
    if refused:
        reasons.append(f"and Shardkeep would not call its own `{'`, `'.join(refused)}`")
    if len(reasons) > 1:
        raise refusal(argument, ", ".join(reasons))
    return base

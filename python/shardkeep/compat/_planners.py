"""Decides which planners must run, and prepares a state for them as DCP does.

Shardkeep plans a save or a load by itself, so DCP's own planners never run. Of a subclass,
Shardkeep runs every step that happens on one rank. The step that sees all ranks' plans is refused.
"""

from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.format_utils import DynamicMetaLoadPlanner

import shardkeep as sk
from shardkeep._introspection import is_dtensor, is_stateful, leaves
from shardkeep.compat._overrides import check, overrides

_STEPS = ("set_up_planner", "create_local_plan", "finish_plan")
_SAVE_STEPS = (*_STEPS, "resolve_data", "lookup_object", "transform_object")
_LOAD_STEPS = (
    *_STEPS,
    "load_bytes",
    "resolve_tensor",
    "lookup_tensor",
    "transform_tensor",
    "commit_tensor",
)


def must_run(planner: Any, loads: bool) -> bool:
    """Whether `planner` has code of its own. Refuses a planner whose code cannot all run."""
    if planner is None:
        return False
    if not loads:
        return bool(
            overrides(planner, check("planner", planner, [DefaultSavePlanner], _SAVE_STEPS))
        )
    # DynamicMetaLoadPlanner only makes up the metadata that DCP cannot get from torch.save's file.
    kinds = [DynamicMetaLoadPlanner, DefaultLoadPlanner]
    return bool(overrides(planner, check("planner", planner, kinds, _LOAD_STEPS)))


def expanded(state: Any) -> dict[Any, Any]:
    """The dict that DCP shows a planner: `state`, with each object's state_dict in its place."""
    if not isinstance(state, Mapping):
        raise sk.ArgumentError("with this planner or writer, the state must be a dict")
    # The sorted order lets the objects run collectives.
    objects = {key: state[key].state_dict() for key in objects_in(state)}
    whole = {key: objects.get(key, value) for key, value in state.items()}
    for name, leaf in leaves(whole):
        if isinstance(leaf, sk.Sharded | sk.PerRank | sk.ModelState | sk.OptimizerState):
            raise sk.UnsupportedError(f"{name!r}: a planner cannot take a {type(leaf).__name__}")
        if is_dtensor(leaf) and any(placement.is_partial() for placement in leaf.placements):
            raise sk.UnsupportedError(f"{name!r}: a planner cannot take a Partial DTensor")
    return whole


def objects_in(state: Mapping[Any, Any]) -> list[Any]:
    """The keys of the objects at the top level of `state`, in sorted order."""
    return sorted((key for key, value in state.items() if is_stateful(value)), key=str)

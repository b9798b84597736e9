"""Runs a save planner on this rank, and collects what DCP would have written as a state."""

import inspect
import io
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import WriteItemType

from shardkeep._adapters.sharded_tensor import from_shards
from shardkeep._introspection import dotted
from shardkeep.compat._overrides import overrides, refusal
from shardkeep.compat._planners import expanded


def _plan(planner: Any, state: Any, storage_meta: Any, is_coordinator: bool) -> Any:
    if "storage_meta" in inspect.signature(planner.set_up_planner).parameters:
        planner.set_up_planner(
            state_dict=state, storage_meta=storage_meta, is_coordinator=is_coordinator
        )
    else:
        planner.set_up_planner(state, is_coordinator)
    plan = planner.create_local_plan()
    # With `enable_plan_caching`, an unchanged plan comes back empty.
    if not getattr(plan, "usable", True):
        plan = planner.plan
    if "finish_plan" in overrides(planner, DefaultSavePlanner):
        plan = planner.finish_plan(plan)
    if plan.storage_data is not None or plan.planner_data not in (None, planner.mappings):
        raise refusal(
            "planner", "its `create_local_plan` adds data to the plan, which is not saved"
        )
    return plan


def _tensor(planner: Any, item: Any, hooks: list[str]) -> Any:
    """The tensor that `planner` would have written for `item`. `hooks` are its own methods."""
    data = planner.resolve_data(item)
    # A hook may hand out one buffer for all items.
    return (
        data.detach().clone()
        if hooks and data is not planner.state_dict.get(item.index.fqn)
        else data
    )


def _value(planner: Any, item: Any, hooks: list[str], allow_pickle: bool) -> Any:
    """The plain value that `planner` would have written for `item`, as bytes of torch.save."""
    if not hooks:
        return planner.lookup_object(item.index)
    written = planner.resolve_data(item).getvalue()
    if item.index.fqn in planner.state_dict:
        value = planner.lookup_object(item.index)
        if written == DefaultSavePlanner.transform_object(planner, item, value).getvalue():
            return value
    try:
        return torch.load(io.BytesIO(written), weights_only=not allow_pickle)
    except Exception as error:
        reason = f"its `{hooks[0]}` turns {item.index.fqn!r} into bytes that hold no plain value"
        raise refusal("planner", reason) from error


def flat_state(
    planner: Any, state: Any, storage_meta: Any, is_coordinator: bool, allow_pickle: bool
) -> dict[str, Any]:
    """The tensors, shards and values that `planner` makes of `state`, by dotted name."""
    items = defaultdict(list)
    for item in _plan(planner, expanded(state), storage_meta, is_coordinator).items:
        items[item.index.fqn].append(item)
    own = overrides(planner, DefaultSavePlanner)
    hooks = [name for name in ("resolve_data", "transform_object") if name in own]
    flat = {}
    for key, (first, *others) in items.items():
        if first.type == WriteItemType.BYTE_IO:
            flat[key] = _value(planner, first, hooks, allow_pickle)
        elif first.type == WriteItemType.TENSOR:
            flat[key] = _tensor(planner, first, hooks)
        else:
            shards = [
                (item.tensor_data.chunk.offsets, _tensor(planner, item, hooks))
                for item in (first, *others)
            ]
            flat[key] = from_shards(first.tensor_data.size, shards[0][1].dtype, shards)
    return flat


def nested(flat: dict[str, Any], planner: Any) -> dict[str, Any]:
    """Puts each entry of `flat` back into the tree. One that `planner` has renamed stays flat."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        path = planner.mappings.get(key, ())
        set_element(tree, path if dotted(*path) == key else (key,), value)
    return tree

"""Stands in for the two kinds of tensor that DCP takes in a dict and Shardkeep's own calls do not.

They are tensors on the meta device, which a load replaces, and tensors that tell DCP where their
shards lie: those with `__create_write_items__`, and those of the CheckpointableTensor protocol.
"""

import operator
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.planner_helpers import _create_write_items
from torch.distributed.checkpoint.utils import find_tensor_shard

from shardkeep._adapters.sharded_tensor import from_shards, is_sharded_tensor
from shardkeep._introspection import SCALARS, is_config, is_dtensor, is_stateful

_SHARD_ATTRIBUTES = ("global_shape", "global_offsets", "local_offsets", "local_sizes")


def _replace_leaves(tree: Any, replace: Callable[[str, Any], Any], name: str = "") -> Any:
    """Puts `replace(dotted name, leaf)` in place of each leaf. A tuple is made anew if need be."""
    kind = type(tree)
    if kind is tuple:
        items = _replace_leaves(list(tree), replace, name)
        return tree if all(map(operator.is_, items, tree)) else tuple(items)
    if kind not in (dict, list) and (
        not isinstance(tree, MutableMapping | list) or is_config(tree) or is_stateful(tree)
    ):
        return replace(name, tree)
    for key, old in list(enumerate(tree) if isinstance(tree, list) else tree.items()):
        if type(old) not in SCALARS:
            new = _replace_leaves(old, replace, f"{name}.{key}" if name else str(key))
            if new is not old:
                tree[key] = new
    return tree


def _device_for(tensor: Any) -> Any:
    """Where a meta tensor gets its memory: as in DCP, on a device that the ranks' backend uses."""
    if is_dtensor(tensor):
        return tensor.device_mesh.device_type
    kinds = (
        [device.type for device in dist.group.WORLD._device_types] if dist.is_initialized() else []
    )
    return kinds[0] if kinds and "cpu" not in kinds else "cpu"


def _with_memory(tensor: Any) -> Any:
    """`tensor`, or a new tensor like it if it is on the meta device."""
    if is_sharded_tensor(tensor) or not tensor.is_meta:
        return tensor
    new = torch.empty_like(tensor, device=_device_for(tensor))
    vars(new).update({key: vars(tensor)[key] for key in _SHARD_ATTRIBUTES if key in vars(tensor)})
    return new


def _as_shards(name: str, tensor: Any) -> Any:
    """`tensor`, or its shards if it describes them to DCP in a way of its own."""
    describes = hasattr(type(tensor), "__create_write_items__") or hasattr(tensor, "global_offsets")
    if not describes or is_dtensor(tensor) or is_sharded_tensor(tensor):
        return tensor
    items = _create_write_items(name, tensor)
    shards = [(i.tensor_data.chunk.offsets, find_tensor_shard(tensor, i.index)) for i in items]
    shape = items[0].tensor_data.size if items else getattr(tensor, "global_shape", tensor.shape)
    return from_shards(shape, tensor.dtype, shards)


class StandIns:
    """Puts stand-ins into the dicts and lists of a state. Leaving `with` takes them out again."""

    def __init__(self, state: Any) -> None:
        self._state = state
        # By the id of each stand-in: the stand-in, and what is to take its place in the end.
        self._afterwards: dict[int, tuple[Any, Any]] = {}
        # The dotted name, the stand-in and the new tensor for each meta tensor.
        self._new: list[tuple[str, Any, Any]] = []

    def give_memory(self) -> None:
        """Stands in for the meta tensors. They come back, unless `keep_memory` is called."""
        self._put_in(_with_memory, lambda name, tensor: tensor)

    def describe_shards(self, loads: bool) -> None:
        """Stands in for the tensors that describe their shards, and in a load for meta tensors."""
        self._put_in(_with_memory if loads else lambda tensor: tensor, _as_shards)

    def _put_in(self, make: Callable[[Any], Any], describe: Callable[[str, Any], Any]) -> None:
        def stand_in(name: str, own: Any) -> Any:
            if not isinstance(own, torch.Tensor):
                return own
            real = make(own)
            if (given := describe(name, real)) is not own:
                self._afterwards[id(given)] = (given, own)
            if real is not own:
                self._new.append((name, given, real))
            return given

        _replace_leaves(self._state, stand_in)

    def keep_memory(self, is_filled: Callable[[str, Any], bool]) -> None:
        """Lets a new tensor stay in the state if `is_filled(dotted name, tensor)` says so."""
        for name, given, real in self._new:
            if is_filled(name, real):
                self._afterwards[id(given)] = (given, real)

    def __enter__(self) -> "StandIns":
        return self

    def __exit__(self, *failure: object) -> None:
        if afterwards := self._afterwards:
            _replace_leaves(self._state, lambda _, leaf: afterwards.get(id(leaf), (0, leaf))[1])

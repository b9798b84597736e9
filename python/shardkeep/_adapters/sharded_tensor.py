"""Support for ShardedTensor, torch's older distributed tensor. `_dispatch` converts each one."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._introspection import is_instance
from shardkeep._state.markers import Sharded
from shardkeep._state.tensors import empty_shard


def is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def from_shards(
    shape: Sequence[int], dtype: torch.dtype, shards: Sequence[tuple[Sequence[int], torch.Tensor]]
) -> Sharded:
    """This rank's part of a tensor, from the offset and the local tensor of each of its shards."""
    if not shards:
        return empty_shard(shape, dtype)
    return Sharded.join(Sharded(local, shape, offset) for offset, local in shards)


def from_sharded_tensor(tensor: Any) -> Sharded:
    """This rank's shards of a ShardedTensor, in a form that the engine takes."""
    shards = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    return from_shards(tensor.size(), tensor.dtype, shards)

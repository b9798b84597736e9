"""Support for ShardedTensor, torch's older distributed tensor. `_dispatch` converts each one."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._errors import UnsupportedError
from shardkeep._introspection import is_instance
from shardkeep._state.adapter import Adapter
from shardkeep._state.markers import Sharded
from shardkeep._state.tensors import empty_shard


def is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


class JoinedShards(Adapter):
    """Several shards of a ShardedTensor on one rank, which are saved and loaded through a copy.

    The engine takes one local tensor for each name, so the shards are concatenated.
    """

    def __init__(self, shape: Sequence[int], shards: Sequence[Any]) -> None:
        self._shape = shape
        self._tensors = [shard.tensor for shard in shards]
        boxes = [(shard.metadata.shard_offsets, shard.metadata.shard_sizes) for shard in shards]
        cut = {d for _, sizes in boxes for d, size in enumerate(sizes) if size != shape[d]}
        if len(cut) != 1:
            raise UnsupportedError("a rank may hold several shards only if one dimension is cut")
        self._dim = dim = cut.pop()
        self._ranges = [(offsets[dim], offsets[dim] + sizes[dim]) for offsets, sizes in boxes]

    def capture(self) -> Any:
        joined = torch.cat([tensor.detach() for tensor in self._tensors], self._dim)
        return Sharded.ranges(joined, self._shape, self._dim, self._ranges)

    def restore(self, loaded: Any) -> None:
        pieces = loaded.local.split([stop - start for start, stop in self._ranges], self._dim)
        for tensor, piece in zip(self._tensors, pieces, strict=True):
            tensor.detach().copy_(piece)


def from_sharded_tensor(tensor: Any) -> Sharded | JoinedShards:
    """This rank's shards of a ShardedTensor, in a form that the engine takes."""
    shape, shards = tensor.size(), tensor.local_shards()
    if len(shards) > 1:
        return JoinedShards(shape, shards)
    if shards:
        return Sharded(shards[0].tensor, shape, shards[0].metadata.shard_offsets)
    return empty_shard(shape, tensor.dtype)

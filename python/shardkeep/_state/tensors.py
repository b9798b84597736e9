"""torch's distributed tensors and tensor subclasses."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parameter import is_lazy

from shardkeep._errors import ArgumentError, UnsupportedError
from shardkeep._extension import core
from shardkeep._introspection import is_instance
from shardkeep._ranks import Ranks
from shardkeep._state.adapter import Adapter
from shardkeep._state.markers import Sharded


def unwrap(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that has the elements of one of a subclass. None if it is made of several."""
    if is_lazy(tensor):
        raise ArgumentError("the tensor is lazy, and has no shape yet")
    if is_instance(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        return unwrap(tensor.wait())
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    if len(inner) != 1 or inner[0].shape != tensor.shape or inner[0].dtype != tensor.dtype:
        return None
    return unwrap(inner[0])


def _placement(placement: Any) -> core.Placement:
    if placement.is_partial():
        return core.Placement.partial()
    if placement.is_replicate():
        return core.Placement.replicate()
    kinds = sys.modules["torch.distributed.tensor.placement_types"]
    if type(placement) not in (kinds.Shard, kinds._StridedShard):
        raise UnsupportedError(f"the placement {placement!r} is not supported")
    return core.Placement.shard(placement.dim, getattr(placement, "split_factor", 1))


def placing(spec: Any, ranks: Ranks) -> core.Placing:
    """The layout of a DTensorSpec."""
    mesh, placements = spec.mesh, spec.placements
    order = getattr(spec, "shard_order", None)
    if order is not None and order != spec.compute_default_shard_order(placements):
        placements = spec._convert_shard_order_to_StridedShard(order, placements, mesh)
    axes = [_placement(placement) for placement in placements]
    names = list(mesh.mesh_dim_names or [])
    rank = ranks.communicator.rank

    # A sub-mesh with all its siblings in the root mesh, or failing that by itself.
    with torch.device("cpu"):
        own = mesh.mesh
        family = mesh._layout.remap_to_tensor(mesh._rank_map) if hasattr(mesh, "_rank_map") else own
    if family.numel() > own.numel():
        members = family.flatten().tolist()
        if all(member in ranks.of_global for member in members):
            return core.Placing(
                family.shape,
                [ranks.of_global[member] for member in members],
                ["other", *names] if names else [],
                [core.Placement.assumed_replica(), *axes],
                rank,
                True,
            )
    members = own.flatten().tolist()
    if ranks.of_global.keys() == set(members) or (
        family.numel() == own.numel() and ranks.of_global.keys() >= set(members)
    ):
        in_job = [ranks.of_global[member] for member in members]
        return core.Placing(own.shape, in_job, names, axes, rank, True)
    return core.Placing(own.shape, members, names, axes, dist.get_rank(), False)


def is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


class JoinedShards(Adapter):
    """Several shards of a ShardedTensor on one rank, which the engine takes as one copy."""

    def __init__(self, shape: Sequence[int], shards: Sequence[Any]) -> None:
        super().__init__()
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
    shape, shards = tensor.size(), tensor.local_shards()
    if len(shards) > 1:
        return JoinedShards(shape, shards)
    if shards:
        return Sharded(shards[0].tensor, shape, shards[0].metadata.shard_offsets)
    nothing = [0] * len(shape)
    return Sharded(torch.empty(nothing, dtype=tensor.dtype, device="cpu"), shape, nothing)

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


def empty_shard(shape: Sequence[int], dtype: torch.dtype) -> Sharded:
    nothing = [0] * len(shape)
    return Sharded(torch.empty(nothing, dtype=dtype, device="cpu"), shape, nothing)


def dtensor_like(like: Any, local: torch.Tensor) -> Any:
    mesh, placements = like.device_mesh, like.placements
    return type(like).from_local(local, mesh, placements, shape=like.shape, stride=like.stride())

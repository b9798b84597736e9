"""Describes DTensors and tensor subclasses in the engine's terms.

`_dispatch` and the adapters call this module.
"""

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
    """The ordinary tensor that holds the elements of `tensor`, which may be a wrapper subclass.

    None if the subclass is made of several tensors or stores another shape or dtype, as a quantized
    weight with its scales does.
    """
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


def _with_siblings(mesh: Any) -> torch.Tensor:
    """The ranks of `mesh` and of its siblings in the root mesh, along an extra first axis."""
    if hasattr(mesh, "_rank_map"):
        return mesh._layout.remap_to_tensor(mesh._rank_map)
    # Older releases of torch know a sub-mesh's axes only by their names in the root mesh.
    meshes = sys.modules["torch.distributed.device_mesh"]._mesh_resources
    root = meshes.get_root_mesh(mesh)
    known = {name: (axis,) for axis, name in enumerate(root.mesh_dim_names or ())}
    known |= getattr(meshes, "flatten_name_to_root_dims", {}).get(root, {})
    if root is mesh or not known.keys() >= set(mesh.mesh_dim_names):
        return mesh.mesh[None]
    axes = [axis for name in mesh.mesh_dim_names for axis in known[name]]
    others = [axis for axis in range(root.ndim) if axis not in axes]
    return root.mesh.permute(*others, *axes).reshape(-1, *mesh.shape)


def placing(spec: Any, ranks: Ranks) -> core.Placing:
    """Translates a DTensorSpec's mesh and placements for the engine."""
    mesh, placements = spec.mesh, spec.placements
    order = getattr(spec, "shard_order", None)
    if order is not None and order != spec.compute_default_shard_order(placements):
        placements = spec._convert_shard_order_to_StridedShard(order, placements, mesh)
    axes = [_placement(placement) for placement in placements]
    names = list(mesh.mesh_dim_names or [])
    rank = ranks.communicator.rank

    # Describe a sub-mesh together with its siblings in the root mesh, if they are all in the call.
    # With tensor parallelism on a (dp, tp) mesh, for example, each dp group has its own tp mesh.
    # The extra axis tells the engine that the groups should hold the same values.
    with torch.device("cpu"):
        own, family = mesh.mesh, _with_siblings(mesh)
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
    # Otherwise describe the mesh alone. The last argument says whether its ranks are numbered as in
    # the call, or are the global ranks of torch.distributed.
    members = own.flatten().tolist()
    if ranks.of_global.keys() == set(members) or (
        family.numel() == own.numel() and ranks.of_global.keys() >= set(members)
    ):
        in_job = [ranks.of_global[member] for member in members]
        return core.Placing(own.shape, in_job, names, axes, rank, True)
    return core.Placing(own.shape, members, names, axes, dist.get_rank(), False)


def empty_shard(shape: Sequence[int], dtype: torch.dtype) -> Sharded:
    """A shard with no elements, for a rank that names a tensor but holds none of it."""
    nothing = [0] * len(shape)
    return Sharded(torch.empty(nothing, dtype=dtype, device="cpu"), shape, nothing)


def dtensor_like(like: Any, local: torch.Tensor) -> Any:
    """A DTensor with the mesh, placements and shape of `like`, around the tensor `local`."""
    mesh, placements = like.device_mesh, like.placements
    return type(like).from_local(local, mesh, placements, shape=like.shape, stride=like.stride())

"""A state whose every bit follows from a seed, in several layouts. `correctness.py` moves it.

The bits come from Python's `random`, so each rank knows what it must end up with without Shardkeep.
"""

import functools
import random
from typing import Any, Literal

import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep._doctor.job import Job, StepFailed

Layout = Literal["rows", "columns", "whole"]

# The extents are primes, so the shards are uneven. The first tensor spans several of Shardkeep's
# buffers, and the last leaves some ranks an empty shard.
_TENSORS = {
    "float32": (2053, 1031),
    "bfloat16": (509, 257),
    "float16": (127, 131),
    "float64": (61, 67),
    "int64": (31, 37),
    "uint8": (251, 13),
    "bool": (17, 19),
    "int32": (2, 3),
}


@functools.cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(dist.group.WORLD, device_type)


def by_rows(local: Any, shape: tuple[int, int]) -> Any:
    """The DTensor of which `local` is this rank's rows. Involves no other rank."""
    from torch.distributed.tensor import DTensor, Shard

    mesh, stride = _mesh(local.device.type), (shape[1], 1)
    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def _noise(seed: str, dtype: str, shape: tuple[int, int]) -> Any:
    kind = getattr(torch, dtype)
    noise = random.Random(f"{seed} {dtype}").randbytes(shape[0] * shape[1] * kind.itemsize)
    data = torch.frombuffer(bytearray(noise), dtype=torch.uint8)
    return (data & 1 if kind is torch.bool else data).view(kind).reshape(shape)


def _bytes(tensor: Any) -> Any:
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten()).view(torch.uint8)


class KnownState:
    """This rank's part of the state of `seed`. Shardkeep's calls take `state`."""

    def __init__(self, job: Job, seed: str, layout: Layout, device: Any) -> None:
        self.state: dict[str, Any] = {"seed": seed}
        self._seed = seed
        self._locals: dict[str, Any] = {}
        self._wanted: dict[str, Any] = {}
        for dtype, shape in _TENSORS.items():
            whole, dim = _noise(seed, dtype, shape), int(layout == "columns")
            share = shape[dim] if layout == "whole" else -(-shape[dim] // job.size)
            start = 0 if layout == "whole" else min(job.rank * share, shape[dim])
            extent = min(share, shape[dim] - start)
            self._wanted[dtype] = whole.narrow(dim, start, extent)
            # Columns are a view into a wider tensor, so that even one rank has strides to follow.
            wider = torch.cat([whole, whole], dim).to(device)
            local = self._locals[dtype] = wider.narrow(dim, start, extent)
            if layout == "whole":
                self.state[dtype] = local
            elif layout == "rows" and dist.is_initialized():
                self.state[dtype] = by_rows(local, shape)
            else:
                self.state[dtype] = sk.Sharded(local, shape, (0, start) if dim else (start, 0))
        self._wanted["replica"] = _noise(seed, "int16", (43, 47))
        self.state["replica"] = self._locals["replica"] = self._wanted["replica"].clone().to(device)

    def erase(self) -> "KnownState":
        self.state["seed"] = ""
        for local in self._locals.values():
            local.zero_()
        return self

    def check(self, whole: dict[str, Any] | None = None) -> None:
        """Raises unless this state, or else `whole`, has exactly the bits of the seed."""
        found = self._locals | {"seed": self.state["seed"]} if whole is None else whole
        for key, wanted in self._wanted.items():
            if (found[key].dtype, found[key].shape) != (wanted.dtype, wanted.shape):
                raise StepFailed(f"'{key}' has another dtype or shape")
            if wrong := int((_bytes(found[key]) != _bytes(wanted)).sum()):
                raise StepFailed(f"'{key}' differs in {wrong} of {wanted.nbytes} bytes")
        if found["seed"] != self._seed:
            raise StepFailed(f"a plain value is {found['seed']!r} instead of {self._seed!r}")

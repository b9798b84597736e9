"""Gives memory to parameters and buffers that have none: those on the meta device, and lazy ones.

A load can still be refused after its template is made, so it fills new tensors, called stand-ins.
Only then does each parameter take over its stand-in's contents. The parameter stays the same
object, so ties and optimizers still refer to it. Adapters reach this as `call.materializer`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._introspection import is_dtensor, local_of


def version_of(tensor: torch.Tensor) -> int:
    """A tensor's version counter, which a load raises when it fills the tensor."""
    return int(local_of(tensor)._version)


@dataclass
class _StandIn:
    """A new `tensor` that is loaded in place of `target`, and its `version` before the load."""

    target: torch.Tensor
    tensor: torch.Tensor
    version: int = 0

    def commit(self) -> None:
        """Gives `target` the stand-in's contents."""
        target, tensor = self.target, self.tensor
        if is_lazy(target):
            target.materialize(tensor.shape, device=tensor.device)
            target.detach().copy_(tensor)
        else:
            # torch.utils.swap_tensors would refuse a weakly referenced parameter, as in an LSTM.
            new = tensor.detach().requires_grad_(target.requires_grad)
            if is_dtensor(target):
                target._local_tensor = new._local_tensor
            torch._C._swap_tensor_impl(target, new)


class Materializer:
    """The stand-ins of one load. `device` is the load's option of that name."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._waiting: dict[int, _StandIn] = {}
        self._committed: set[int] = set()

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        """The device of `tensor`, or for a meta tensor the device where it is to get memory."""
        if not tensor.is_meta:
            return tensor.device
        if self._device is not None:
            return torch.device(self._device)
        if is_dtensor(tensor):
            return torch.device(tensor.device_mesh.device_type)
        default = torch.get_default_device()
        return torch.device("cpu") if default.type == "meta" else default

    def add(self, target: torch.Tensor, shape: Sequence[int] | None, zeros: bool) -> torch.Tensor:
        """Returns the stand-in for `target`, which is the same for each name of a tied tensor.

        A lazy target needs a `shape`. `zeros` clears the stand-in, for a load that may fill only a
        part of it.
        """
        known = self._waiting.get(id(target))
        if known is None or (shape is not None and list(known.tensor.shape) != list(shape)):
            with torch.inference_mode(False), torch.no_grad():
                device = self.device_of(target.data if is_lazy(target) else target)
                if shape is None:
                    tensor = torch.empty_like(target, device=device)
                else:
                    tensor = torch.empty(shape, dtype=target.data.dtype, device=device)
            known = self._waiting[id(target)] = _StandIn(target, tensor)
        if zeros:
            known.tensor.zero_()
        known.version = version_of(known.tensor)
        return known.tensor

    def commit(self) -> None:
        """Moves each stand-in that was filled into its target.

        Adapters call this first in `restore`, because one object may refer to another's parameters,
        and either may be restored first.
        """
        waiting, self._waiting = self._waiting, {}
        for key, stand_in in waiting.items():
            if version_of(stand_in.tensor) != stand_in.version:
                with torch.inference_mode(False):
                    stand_in.commit()
                self._committed.add(key)

    def fill_now(self, target: torch.Tensor, value: torch.Tensor) -> None:
        """Gives the meta tensor `target` memory at once, holding a copy of `value`."""
        with torch.inference_mode(False), torch.no_grad():
            own = torch.empty_like(target, device=self.device_of(target))
            _StandIn(target, own.copy_(value)).commit()

    def was_filled(self, target: torch.Tensor) -> bool:
        return id(target) in self._committed

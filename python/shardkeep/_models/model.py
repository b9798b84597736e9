"""`Model`, the view of one module that a call works with: its tensors under their plain names.

`_dispatch` makes one for each module in a state. The module adapter takes its state_dict from it,
and the optimizer adapter the names of parameters.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._errors import ArgumentError
from shardkeep._introspection import dotted, is_instance, type_name
from shardkeep._models.custom_code import edits_on_save, overrides
from shardkeep._models.frameworks import strip_framework
from shardkeep._models.fsdp1 import FLAT_PARAMETER, Fsdp1Wrappers
from shardkeep._models.parameters import Member, SteppedTensor
from shardkeep._models.plain_names import COMPILE_CHILD, DATA_PARALLEL, DDP_CHILD, PlainNames
from shardkeep._state.markers import Sharded

# The package of FSDP2, and its package in torch 2.5.
_FSDP2_PACKAGES = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")


def is_stage(value: object) -> bool:
    """Whether `value` is a stage of torch.distributed.pipelining."""
    return is_instance(value, "torch.distributed.pipelining.stage", "_PipelineStageBase")


def module_of(part: Any) -> nn.Module:
    """The module to save and load for `part`, which is a module or a pipeline stage."""
    module = strip_framework(part.submod if is_stage(part) else part)
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"a model must be a module or a pipeline stage, not {type_name(part)}")
    # If the wrapped module overrides load_state_dict, use that module. The wrapper's own
    # load_state_dict would skip the override.
    inner: Any = module
    while name := _wrapped_name(inner):
        inner = getattr(inner, name)
    return inner if overrides(inner, "load_state_dict") else module


def _wrapped_name(module: Any) -> str | None:
    """The attribute that holds the module inside DDP or torch.compile. None for other modules."""
    if isinstance(module, DATA_PARALLEL):
        return DDP_CHILD
    return COMPILE_CHILD if COMPILE_CHILD in module._modules else None


class Model:
    """A module with its wrappers and submodules, inspected once for one call."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.modules = list(module.named_modules(remove_duplicate=False))
        self.plain = PlainNames(self.modules)
        self.fsdp1 = Fsdp1Wrappers(self.modules, self.plain)

    def prefix_of(self, path: str) -> str:
        """What plain names start with inside the submodule at `path`, such as "layers.0."."""
        return f"{name}." if (name := self.plain(path)) else ""

    def state_dict(self) -> dict[str, Any]:
        """The module's state_dict, without the parameters that are in `flattened`."""
        with self.fsdp1.as_modules(self._gathered):
            # keep_vars gives the parameters themselves and not detached views. But the program's
            # own hooks may not expect tensors that need a gradient.
            if any(edits_on_save(module) for _, module in self.modules):
                raw: dict[str, Any] = self.module.state_dict()
            else:
                raw = self.module.state_dict(keep_vars=True)
        if self.fsdp1:
            for key in list(raw):
                if key.endswith(FLAT_PARAMETER) or self.plain(key) in self.flattened:
                    del raw[key]
        return raw

    @cached_property
    def _gathered(self) -> tuple[str, ...]:
        """The prefixes of submodules whose own state_dict code needs FSDP1's parameters whole."""
        modules = self.modules if self.fsdp1 else ()
        return tuple(self.prefix_of(path) for path, module in modules if edits_on_save(module))

    @cached_property
    def flattened(self) -> dict[str, Sharded]:
        """This rank's shard of each parameter that FSDP1 has flattened, by plain name."""
        parts: dict[str, Sharded] = {}
        for stepped in self.fsdp1.stepped():
            for member in stepped.members:
                part = member.part_of(stepped.shard)
                part._owner = stepped.parameter
                parts |= {n: part for n in member.names if not n.startswith(self._gathered)}
        return parts

    def tensors(self) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
        """Yields (plain name, module, tensor) for each parameter and buffer, saved or not."""
        for path, module in self.modules:
            plain = self.plain(path)
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield dotted(plain, name), module, tensor

    @cached_property
    def stepped(self) -> dict[int, SteppedTensor]:
        """Every tensor of the model that an optimizer may have been given, by the tensor's id."""
        for _, module in self.modules:
            # After a forward pass, an FSDP2 module may hold gathered copies in place of the sharded
            # parameters that the optimizer knows.
            if any(is_instance(module, package, "FSDPModule") for package in _FSDP2_PACKAGES):
                module.reshard()
        flat = {id(stepped.parameter): stepped for stepped in self.fsdp1.stepped()}
        found: dict[int, SteppedTensor] = {}
        for name, _, tensor in self.tensors():
            if id(tensor) in found:
                found[id(tensor)].members[0].names.append(name)
            elif id(tensor) not in flat:
                shape = () if is_lazy(tensor) else tensor.shape
                found[id(tensor)] = SteppedTensor(tensor, [Member([name], shape)])
        return found | flat

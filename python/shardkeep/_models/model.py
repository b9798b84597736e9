"""A module as one call sees it: its tensors under the plain model's names."""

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


def is_stage(value: object) -> bool:
    return is_instance(value, "torch.distributed.pipelining.stage", "_PipelineStageBase")


def module_of(part: Any) -> nn.Module:
    module = strip_framework(part.submod if is_stage(part) else part)
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"a model must be a module or a pipeline stage, not {type_name(part)}")
    # A wrapper's load_state_dict would pass over that of the module within.
    inner: Any = module
    while name := _wrapped_name(inner):
        inner = getattr(inner, name)
    return inner if overrides(inner, "load_state_dict") else module


def _wrapped_name(module: Any) -> str | None:
    if isinstance(module, DATA_PARALLEL):
        return DDP_CHILD
    return COMPILE_CHILD if COMPILE_CHILD in module._modules else None


class Model:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.modules = list(module.named_modules(remove_duplicate=False))
        self.plain = PlainNames(self.modules)
        self.fsdp1 = Fsdp1Wrappers(self.modules, self.plain)

    def prefix_of(self, path: str) -> str:
        """What the plain names within the module at this path start with."""
        return f"{name}." if (name := self.plain(path)) else ""

    def state_dict(self) -> dict[str, Any]:
        """The module's own, but without `flattened`."""
        with self.fsdp1.as_modules(self._gathered):
            # The program's own code may not expect tensors that need a gradient.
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
        """The prefixes under which the program's own code must see FSDP1's parameters whole."""
        modules = self.modules if self.fsdp1 else ()
        return tuple(self.prefix_of(path) for path, module in modules if edits_on_save(module))

    @cached_property
    def flattened(self) -> dict[str, Sharded]:
        """The parameters that FSDP1 has flattened, as they lie on this rank."""
        parts: dict[str, Sharded] = {}
        for stepped in self.fsdp1.stepped():
            for member in stepped.members:
                part = member.part_of(stepped.shard)
                part._owner = stepped.parameter
                parts |= {n: part for n in member.names if not n.startswith(self._gathered)}
        return parts

    def tensors(self) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
        """Every parameter and buffer, saved or not, with its plain name and its module."""
        for path, module in self.modules:
            plain = self.plain(path)
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield dotted(plain, name), module, tensor

    @cached_property
    def stepped(self) -> dict[int, SteppedTensor]:
        """By the id of the parameter."""
        for _, module in self.modules:
            # After a forward pass, it may be showing gathered copies.
            if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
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

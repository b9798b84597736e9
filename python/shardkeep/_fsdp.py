"""FSDP1, whose parameters are ranges of flat tensors.

They are saved and loaded where they lie. Its own state dicts would gather each one first.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import nn

from shardkeep._errors import ArgumentError, UnsupportedError
from shardkeep._kinds import dotted, is_instance, loaded
from shardkeep._names import PlainNames
from shardkeep._parts import Sharded

FLAT_PARAMETER = "_flat_param"
_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


@dataclass(frozen=True)
class Member:
    """One of the model's parameters, as this rank holds it in a tensor that an optimizer steps."""

    #: More than one if it is tied.
    names: list[str]
    shape: Sequence[int]
    #: Its elements in the stepped tensor, if that is flat, and which of its own is the first.
    elements: slice | None = None
    start: int = 0

    def part_of(self, tensor: torch.Tensor) -> Any:
        """Its part of the stepped tensor, or of one like that."""
        if self.elements is None:
            return tensor
        return Sharded.flat(tensor.detach().view(-1)[self.elements], self.shape, self.start)


@dataclass(frozen=True)
class Stepped:
    """A tensor that an optimizer may have been given."""

    parameter: torch.Tensor
    members: list[Member]
    #: For a flat one: its elements on this rank. FSDP may be showing others in `parameter`.
    shard: torch.Tensor | None = None


class Units:
    """The FSDP1 wrappers of a model. There may be none."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]], plain: PlainNames) -> None:
        self._wrappers = {
            id(module): module
            for _, module in modules
            if is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")
        }
        self._handles = [(w, w._handle) for w in self._wrappers.values() if w._handle is not None]
        self._paths: defaultdict[int, list[str]] = defaultdict(list)
        for name, module in modules if self._handles else ():
            self._paths[id(module)].append(plain(name))
        if loaded("torch.distributed.fsdp", "FullyShardedDataParallel") is not None:
            self._refuse_strays(modules)

    def _refuse_strays(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        """A module from within a wrapper lacks its parameters, or shows only shards of them."""
        wrapped = tuple(
            f"{name}." if name else "" for name, m in modules if id(m) in self._wrappers
        )
        for name, module in modules:
            if f"{name}.".startswith(wrapped):
                continue
            has_views = vars(module).get("_fsdp_use_orig_params") is False and any(
                isinstance(value, torch.Tensor) for value in vars(module).values()
            )
            if has_views or any(hasattr(p, "_fsdp_flattened") for p in module._parameters.values()):
                raise ArgumentError(
                    "FSDP1 keeps this module's parameters in a wrapper around it. Pass that wrapper"
                )

    def stepped(self) -> Iterator[Stepped]:
        for _, handle in self._handles:
            flat = handle.flat_param
            shard = (flat._local_shard if hasattr(flat, "_local_shard") else flat).detach()
            members = [self._member(flat, i) for i in range(flat._num_params)]
            if flat._params is None:
                yield Stepped(flat, members, shard)
                continue
            for parameter, member in zip(flat._params, members, strict=True):
                own = shard[member.elements]
                whole = Member(member.names, member.shape, slice(None), member.start)
                shown = own if handle.uses_sharded_strategy else own.view(member.shape)
                yield Stepped(parameter, [whole], shown)

    def _member(self, flat: Any, i: int) -> Member:
        info, place = flat._param_infos[i], flat._shard_param_infos[i]
        holders = [info] + [
            tie
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        names = [dotted(path, h.param_name) for h in holders for path in self._paths[id(h.module)]]
        if flat._param_extensions[i] is not None:
            raise UnsupportedError(
                f"{names[0]!r} is under both FSDP1 and tensor parallel. Use FSDP2"
            )
        if not flat._contiguities[i]:
            raise UnsupportedError(f"{names[0]!r} is not contiguous, and FSDP1 has flattened it")
        if not place.in_shard:
            return Member(names, flat._shapes[i], slice(0, 0))
        elements = slice(place.offset_in_shard, place.offset_in_shard + place.numel_in_shard)
        return Member(names, flat._shapes[i], elements, place.intra_param_start_idx)

    @contextmanager
    def without_hooks(self) -> Iterator[None]:
        """Makes state_dict and load_state_dict treat the wrappers as ordinary modules."""
        hidden = [(w, name, getattr(w, name)) for w in self._wrappers.values() for name in _HOOKS]
        for wrapper, name, _ in hidden:
            setattr(wrapper, name, OrderedDict())
        try:
            yield
        finally:
            for wrapper, name, hooks in hidden:
                setattr(wrapper, name, hooks)

    def drop_gathered(self) -> None:
        """After a forward pass, FSDP may keep whole parameters, and would not gather them again."""
        for wrapper, handle in self._handles:
            gathered = hasattr(handle.flat_param, "_full_param_padded")
            if gathered and handle.uses_sharded_strategy and not handle.needs_unshard():
                import_module("torch.distributed.fsdp._runtime_utils")._reshard(
                    wrapper, handle, True
                )

"""Support for FSDP1 (FullyShardedDataParallel), which keeps parameters as ranges of flat tensors.

FSDP1's own state dicts would gather each parameter. Shardkeep instead saves and loads the ranges
where they lie. `Model` uses this module.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from shardkeep._errors import ArgumentError, UnsupportedError
from shardkeep._introspection import dotted, if_imported
from shardkeep._models.custom_code import is_torch_code
from shardkeep._models.parameters import Member, SteppedTensor
from shardkeep._models.plain_names import FSDP1_CHILD, PlainNames

FLAT_PARAMETER = "_flat_param"
_INNER = f"{FSDP1_CHILD}."


def _hide_wrapper(_module: nn.Module, values: Any, prefix: str, _metadata: Any) -> None:
    """A state_dict hook that takes the wrapper's attribute out of the keys."""
    import_module("torch.distributed.utils")._replace_by_prefix(values, prefix + _INNER, prefix)


def _show_wrapper(values: Any, prefix: str, *_: Any) -> None:
    """A load_state_dict pre hook that puts the wrapper's attribute back into the keys."""
    import_module("torch.distributed.utils")._replace_by_prefix(values, prefix, prefix + _INNER)


def _put_whole(name: str, whole: Any, _module: nn.Module, values: Any, prefix: str, _: Any) -> None:
    """A state_dict hook that supplies a gathered parameter."""
    values[prefix + name] = whole


# For each hook dict of a wrapper, what `as_modules` puts in place of FSDP1's own hook.
_HOOKS = {
    "_state_dict_pre_hooks": None,
    "_state_dict_hooks": _hide_wrapper,
    "_load_state_dict_pre_hooks": _show_wrapper,
    "_load_state_dict_post_hooks": None,
}


def _under_tensor_parallel(member: Member, spec: Any) -> Member:
    """Corrects a member that FSDP1 made from the local tensor of a DTensor with this `spec`."""
    if not hasattr(spec, "placements"):
        raise UnsupportedError(f"FSDP1 has flattened {member.names[0]!r}, which is no DTensor")
    utilities = import_module("torch.distributed.tensor._utils")
    size, offset = utilities.compute_local_shape_and_global_offset(
        spec.shape, spec.mesh, spec.placements
    )
    return replace(member, shape=spec.shape, within=(offset, size))


class Fsdp1Wrappers:
    """The FSDP1 wrappers within one model. False if there are none."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]], plain: PlainNames) -> None:
        kind = if_imported("torch.distributed.fsdp", "FullyShardedDataParallel")
        self._wrappers = {id(m): m for _, m in modules if kind and isinstance(m, kind)}
        self._handles = [(w, w._handle) for w in self._wrappers.values() if w._handle is not None]
        # The plain names of each module, by the module's id.
        self._paths: defaultdict[int, list[str]] = defaultdict(list)
        for name, module in modules if self._handles else ():
            self._paths[id(module)].append(plain(name))
        if kind is not None:
            self._refuse_inner_modules(modules)
        for _, handle in self._handles:
            # If the program has replaced a parameter's `data`, copy that into the flat tensor, as
            # FSDP1 does before a forward pass.
            if handle._use_orig_params and handle._writeback_orig_params():
                handle._use_sharded_views()

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def _refuse_inner_modules(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        """Refuses a module that was taken out of its FSDP1 wrapper.

        Such a module lacks its parameters, or shows only this rank's shards of them.
        """
        wrapped = tuple(f"{n}." if n else "" for n, m in modules if id(m) in self._wrappers)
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

    def stepped(self) -> Iterator[SteppedTensor]:
        """Yields each flat parameter, or with `use_orig_params` each original parameter."""
        for _, handle in self._handles:
            flat = handle.flat_param
            shard = (flat._local_shard if hasattr(flat, "_local_shard") else flat).detach()
            members = [self._member(flat, i) for i in range(flat._num_params)]
            if flat._params is None:
                yield SteppedTensor(flat, members, shard)
                continue
            for parameter, member in zip(flat._params, members, strict=True):
                own = shard[member.elements]
                whole = replace(member, elements=slice(None))
                shown = own if handle.uses_sharded_strategy else own.view(parameter.shape)
                yield SteppedTensor(parameter, [whole], shown)

    def _member(self, flat: Any, i: int) -> Member:
        """Describes the `i`th parameter of the flat parameter `flat`."""
        info, place = flat._param_infos[i], flat._shard_param_infos[i]
        holders = [info] + [
            tie
            for tie in flat._shared_param_infos
            if tie.prim_module is info.module and tie.prim_param_name == info.param_name
        ]
        names = [dotted(path, h.param_name) for h in holders for path in self._paths[id(h.module)]]
        # In torch 2.5, FSDP1 flattens every parameter in row-major order, whatever its strides.
        if hasattr(flat, "_contiguities") and not flat._contiguities[i]:
            raise UnsupportedError(f"{names[0]!r} is not contiguous, and FSDP1 has flattened it")
        member = Member(names, flat._shapes[i], slice(0, 0))
        if (spec := flat._param_extensions[i]) is not None:
            member = _under_tensor_parallel(member, spec)
        if not place.in_shard:
            return member
        first, count = place.offset_in_shard, place.numel_in_shard
        elements = slice(first, first + count)
        return replace(member, elements=elements, start=place.intra_param_start_idx, count=count)

    @contextmanager
    def as_modules(self, gathered: tuple[str, ...]) -> Iterator[None]:
        """Makes state_dict and load_state_dict treat the wrappers as ordinary modules, for a while.

        FSDP1's hooks are set aside, and the program's own stay. Parameters whose plain names start
        with a prefix in `gathered` appear whole in state_dict.
        """
        with ExitStack() as stack:
            for module, name, whole in self._gather(gathered):
                hook = module._register_state_dict_hook(partial(_put_whole, name, whole))
                stack.enter_context(hook)
                module._state_dict_hooks.move_to_end(hook.id, last=False)
            for wrapper in self._wrappers.values():
                for table, substitute in _HOOKS.items():
                    hooks = getattr(wrapper, table)
                    stack.callback(setattr, wrapper, table, hooks)
                    own = {key: substitute if is_torch_code(h) else h for key, h in hooks.items()}
                    setattr(wrapper, table, OrderedDict((k, h) for k, h in own.items() if h))
            yield

    def _gather(self, prefixes: tuple[str, ...]) -> list[tuple[Any, str, torch.Tensor]]:
        """Gathers the parameters under `prefixes`, as (module, name, whole copy). Collective."""
        found = []
        for wrapper, handle in self._handles if prefixes else ():
            flat = handle.flat_param
            wanted = [
                (info.module, info.param_name)
                for info in (*flat._param_infos, *flat._shared_param_infos)
                for path in self._paths[id(info.module)]
                if dotted(path, info.param_name).startswith(prefixes)
            ]
            if wanted:
                with wrapper.summon_full_params(wrapper, recurse=False, writeback=False):
                    found += [(m, name, getattr(m, name).detach().clone()) for m, name in wanted]
        return found

    def drop_gathered(self) -> None:
        """Frees the whole parameters that FSDP1 may have kept since a forward pass.

        FSDP1 would otherwise go on using those, and not gather the shards that were just loaded.
        """
        for wrapper, handle in self._handles:
            gathered = hasattr(handle.flat_param, "_full_param_padded")
            if gathered and handle.uses_sharded_strategy and not handle.needs_unshard():
                runtime = import_module("torch.distributed.fsdp._runtime_utils")
                runtime._reshard(wrapper, handle, True)

"""Temporary hooks that let load_state_dict copy a whole value into a sharded or empty tensor.

The program's own load code hands on ordinary tensors. load_state_dict's copy of one would fail for
a DTensor or a parameter that FSDP1 has flattened, and would do nothing on the meta device.
`ModuleLoad` installs these hooks around load_state_dict.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._errors import MismatchError
from shardkeep._introspection import is_dtensor
from shardkeep._models.model import Model
from shardkeep._models.parameters import Member
from shardkeep._state.materializer import Materializer
from shardkeep._state.tensors import dtensor_like


def _check_cast(key: str, value: Any, target: Any, spare: list[str]) -> None:
    """Refuses a cast that would destroy values, as the engine does for tensors that it fills.

    One case is an 8-bit float whose scale is among the `spare` keys, which the module does not
    take. The other is a number that is too large for the target's dtype.
    """
    are_floats = value.is_floating_point() and target.is_floating_point()
    if value.dtype == target.dtype or not are_floats:
        return
    if value.element_size() == 1 and (scale := next((k for k in spare if "scale" in k), None)):
        raise MismatchError(
            f"{key!r} is saved as {value.dtype} with the scale {scale!r}, which the module has no "
            "place for, so a cast would give wrong values"
        )
    local, largest = value.to_local() if is_dtensor(value) else value, torch.finfo(value.dtype).max
    if local.is_meta or torch.finfo(target.dtype).max >= largest or target.element_size() == 1:
        return
    if (local.to(target.dtype).isinf() & (local.abs() < largest)).any():
        raise MismatchError(f"{key!r} has a number that is too large for {target.dtype}")


def _shard_like(target: Any, whole: torch.Tensor) -> Any:
    """Makes a DTensor of `whole`. Every rank has that value, so nothing is sent."""
    mesh, placements = target.device_mesh, target.placements
    if torch.__version__ >= (2, 7):
        distribute = import_module("torch.distributed.tensor").distribute_tensor
        return distribute(whole, mesh, placements, src_data_rank=None)
    # In older releases of torch, distribute_tensor always scatters one rank's value.
    local = whole.detach()
    for axis, index in enumerate(mesh.get_coordinate() or ()):
        if placements[axis].is_shard():
            shards, _ = placements[axis]._split_tensor(local, mesh.size(axis), with_padding=False)
            local = shards[index]
    return dtensor_like(target, local)


def _place(
    module: nn.Module, materializer: Materializer, values: Any, prefix: str, *_: Any
) -> None:
    """A pre hook that shards a whole value for a DTensor, and gives a meta tensor memory."""
    targets = dict([*module._parameters.items(), *module._buffers.items()])
    names = (key.removeprefix(prefix) for key in values if key.startswith(prefix))
    spare = [prefix + name for name in names if "." not in name and name not in targets]
    for name, target in targets.items():
        value = values.get(prefix + name)
        if target is None or is_lazy(target) or not isinstance(value, torch.Tensor):
            continue
        _check_cast(prefix + name, value, target, spare)
        if is_dtensor(target) and not is_dtensor(value) and value.shape == target.shape:
            value = values[prefix + name] = _shard_like(target, value)
        if target.is_meta and not value.is_meta and value.shape == target.shape:
            materializer.fill_now(target, value)


def _place_flat(
    module: nn.Module,
    name: str,
    member: Member,
    shard: torch.Tensor,
    values: Any,
    prefix: str,
    _metadata: Any,
    _strict: bool,
    missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    """A pre hook that copies this rank's range of a whole value into FSDP1's flat `shard`."""
    key = prefix + name
    value = values.pop(key, None)
    if value is None:
        missing.append(key)
    elif list(value.shape) != list(member.shape):
        errors.append(f"size mismatch for {key}: {list(value.shape)} into {list(member.shape)}")
    else:
        _check_cast(key, value, shard, [])
        member.part_of(shard).local.copy_(member.elements_of(value))
    # With use_orig_params the module still has the parameter. Hand it to itself, so that
    # load_state_dict does not find the key missing.
    if module._parameters.get(name) is not None:
        values[key] = module._parameters[name]


@contextmanager
def placing_hooks(
    model: Model, prefixes: tuple[str, ...], materializer: Materializer
) -> Iterator[None]:
    """Installs the hooks on the submodules under `prefixes`. They run after the program's own."""
    named = ((model.prefix_of(path), module) for path, module in model.modules)
    modules = {name: module for name, module in named if name.startswith(prefixes)}
    hooks = [(module, partial(_place, module, materializer)) for module in modules.values()]
    for stepped in model.fsdp1.stepped() if modules else ():
        for member, full in ((m, name) for m in stepped.members for name in m.names):
            name = full.rpartition(".")[2]
            if (module := modules.get(full.removesuffix(name))) is not None:
                hooks.append((module, partial(_place_flat, module, name, member, stepped.shard)))
    with ExitStack() as stack:
        for module, hook in hooks:
            # Call nn.Module's method directly. A scripted module refuses the registration, and yet
            # runs such hooks.
            stack.enter_context(nn.Module._register_load_state_dict_pre_hook(module, hook))
        yield

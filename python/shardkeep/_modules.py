"""Modules, under the plain model's names."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from shardkeep._errors import ArgumentError
from shardkeep._fsdp import FLAT_PARAMETER, Member, Stepped, Units
from shardkeep._kinds import dotted, is_instance, leaves, type_name
from shardkeep._names import PlainNames
from shardkeep._native import core
from shardkeep._objects import BLANK, Adapter
from shardkeep._parts import Sharded

if TYPE_CHECKING:
    from shardkeep._call import Call

_EXTRA_STATE = "_extra_state"
# Their buffers take their shapes from the data. torch and torchao each have a copy of them.
_OBSERVERS = frozenset(("ObserverBase", "FakeQuantizeBase"))


def is_stage(value: object) -> bool:
    return is_instance(value, "torch.distributed.pipelining.stage", "_PipelineStageBase")


def _is_torchs(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith(("torch.nn.", "torch.distributed."))


def _loads_in_its_own_way(module: nn.Module) -> bool:
    hooks = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    steps = [type(module)._load_from_state_dict, type(module).load_state_dict]
    return not all(_is_torchs(step) for step in steps + [getattr(h, "hook", h) for h in hooks])


class Model:
    """A module as one call sees it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.modules = list(module.named_modules(remove_duplicate=False))
        self.plain = PlainNames(self.modules)
        self.units = Units(self.modules, self.plain)

    def state_dict(self) -> dict[str, Any]:
        """Under the wrappers' names, and without what FSDP1 has flattened."""
        with self.units.without_hooks():
            if type(self.module).state_dict is nn.Module.state_dict:
                raw: dict[str, Any] = self.module.state_dict(keep_vars=True)
            else:
                raw = self.module.state_dict()
        if self.flattened:
            for key in list(raw):
                if key.endswith(FLAT_PARAMETER) or self.plain(key) in self.flattened:
                    del raw[key]
        return raw

    @cached_property
    def flattened(self) -> dict[str, Sharded]:
        parts = {}
        for stepped in self.units.stepped():
            for member in stepped.members:
                part = member.part_of(stepped.shard)
                part._owner = stepped.parameter
                parts.update(dict.fromkeys(member.names, part))
        return parts

    def tensors(self) -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
        """Every parameter and buffer, saved or not, with its plain name and its module."""
        for path, module in self.modules:
            plain = self.plain(path)
            for name, tensor in itertools.chain(
                module._parameters.items(), module._buffers.items()
            ):
                if tensor is not None:
                    yield dotted(plain, name), module, tensor

    @cached_property
    def stepped(self) -> dict[int, Stepped]:
        """By the id of the parameter."""
        for _, module in self.modules:
            # After a forward pass, it may be showing gathered copies.
            if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
                module.reshard()
        flat = {id(stepped.parameter): stepped for stepped in self.units.stepped()}
        found: dict[int, Stepped] = {}
        for name, _, tensor in self.tensors():
            if id(tensor) in found:
                found[id(tensor)].members[0].names.append(name)
            elif id(tensor) not in flat:
                shape = () if is_lazy(tensor) else tensor.shape
                found[id(tensor)] = Stepped(tensor, [Member([name], shape)])
        return found | flat


class _Loading:
    """One model's part in a load."""

    def __init__(self, call: "Call", model: Model, saved: dict[str, core.SavedTensor]) -> None:
        self._stand_ins = call.stand_ins
        self._model = model
        self._saved = saved
        self._raw = model.state_dict()
        self._live = {name: (module, tensor) for name, module, tensor in model.tensors()}
        self._names = {key: model.plain(key) for key in self._raw}
        self._stood_in: dict[str, torch.Tensor] = {}
        self.template: dict[str, Any] = dict(model.flattened)
        for key, name in self._names.items():
            value = self._raw[key]
            if not (is_lazy(value) and name not in saved):
                self.template[name] = self._template_for(name, value)

    def _template_for(self, name: str, value: Any) -> Any:
        saved = self._saved.get(name)
        if name.endswith(_EXTRA_STATE):
            if saved and type(value) is torch.Tensor and list(value.shape) != saved.shape:
                return value.new_empty(saved.shape)
            holds_tensors = any(isinstance(v, torch.Tensor | Sharded) for _, v in leaves(value))
            return value if holds_tensors else BLANK
        if name not in self._live:
            return value
        module, tensor = self._live[name]
        shape = None
        if saved and (is_lazy(tensor) or (saved.shape != list(tensor.shape) and _observes(module))):
            shape = saved.shape
        elif not tensor.is_meta:
            return value
        self._stood_in[name] = tensor
        return self._stand_ins.add(tensor, shape, zeros=bool(saved and saved.may_resize))

    def restore(self, loaded: dict[str, Any]) -> None:
        # Tensors were filled in place, and load_state_dict is slow for a model with many.
        needed = bool(self._stood_in) or any(
            _loads_in_its_own_way(m) for _, m in self._model.modules
        )
        for key, name in self._names.items():
            value = loaded.get(name, BLANK)
            if name in self._stood_in:
                target = self._stood_in[name]
                value = target if self._stand_ins.was_filled(target) else BLANK
            if value is BLANK:
                del self._raw[key]
                continue
            self._raw[key] = value
            needed |= name not in self._live or value is not self._live[name][1]
        self._model.units.drop_gathered()
        if needed:
            with self._model.units.without_hooks():
                self._model.module.load_state_dict(self._raw, strict=False)


def _observes(module: nn.Module) -> bool:
    return any(kind.__name__ in _OBSERVERS for kind in type(module).__mro__)


def module_of(part: Any) -> nn.Module:
    module = part.submod if is_stage(part) else part
    if not isinstance(module, nn.Module):
        raise ArgumentError(f"a model must be a module or a pipeline stage, not {type_name(part)}")
    return module


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for name, value in part.items():
        if whole.setdefault(name, value) is not value:
            raise ArgumentError(
                f"two parts of the model have a {name!r}. Name layers as in the whole model"
            )


class ModelAdapter(Adapter):
    def __init__(self, call: "Call", name: str, models: Sequence[Model]) -> None:
        self._call = call
        self._name = name
        self._models = models
        self._loadings: list[_Loading] = []

    def capture(self) -> Any:
        whole: dict[str, Any] = {}
        for model in self._models:
            own = {model.plain(k): v for k, v in model.state_dict().items() if not is_lazy(v)}
            _merge(whole, own | model.flattened)
        return whole

    def prepare(self, saved: core.Saved) -> Any:
        by_name = {tensor.name: tensor for tensor in saved.tensors()}
        self._loadings = [_Loading(self._call, model, by_name) for model in self._models]
        whole: dict[str, Any] = {}
        for loading in self._loadings:
            _merge(whole, loading.template)
        return whole

    def restore(self, loaded: Any) -> None:
        self._call.stand_ins.commit()
        for loading in self._loadings:
            loading.restore(loaded)
        self._call.unfilled += [
            dotted(self._name, name)
            for model in self._models
            for name, _, tensor in model.tensors()
            if is_lazy(tensor) or tensor.is_meta
        ]

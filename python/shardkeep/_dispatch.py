"""Chooses how each object of a state is saved and loaded. A new adapter is registered here.

Every public call with a state opens a `Call` with `open_call`, and hands it to the extension. The
extension walks the state, and converts dicts, lists, scalars, tensors and DTensors by itself. For
any other object it asks `Call.live`, which picks the adapter.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardkeep._adapters.generators import GeneratorAdapter
from shardkeep._adapters.module.adapter import ModelAdapter
from shardkeep._adapters.optimizer.adapter import OptimizerAdapter, named_parameters_of
from shardkeep._adapters.scheduler import SchedulerAdapter
from shardkeep._adapters.sharded_tensor import from_sharded_tensor, is_sharded_tensor
from shardkeep._adapters.state_dict import StateDictAdapter
from shardkeep._adapters.stateful import StatefulAdapter
from shardkeep._adapters.tensor_subclass import SubclassAdapter, shard_box_of
from shardkeep._adapters.torchdata_loader import TorchdataAdapter
from shardkeep._errors import ArgumentError, UnsupportedError, in_engine
from shardkeep._introspection import dotted, if_imported, is_dtensor, is_stateful, leaves, type_name
from shardkeep._models.frameworks import strip_framework
from shardkeep._models.model import Model, is_stage, module_of
from shardkeep._models.parameters import Member, SteppedTensor
from shardkeep._notices import warn
from shardkeep._ranks import Ranks, ranks_of
from shardkeep._state.adapter import BLANK, Adapter
from shardkeep._state.composites import is_sparse_or_quantized, parts_of, refill
from shardkeep._state.context import CallContext
from shardkeep._state.markers import ModelState, OptimizerState, PerRank, Sharded
from shardkeep._state.tensors import unwrap
from shardkeep._versions import is_versioned

# The values of PerRank's `on_resize`, in the order of the engine's enum OnResize.
_ON_RESIZE = ("error", "skip", "all", "keep")
# How many names the warning about unfilled tensors lists.
_SHOWN_NAMES = 5


class Call(CallContext):
    """One public call, as the extension sees it (python/binding/converter.h)."""

    def __init__(self, ranks: Ranks, state: object, options: dict[str, Any], loads: bool) -> None:
        """Removes from `options` the keywords that only Python acts on, such as `device`."""
        super().__init__(ranks, options, options.pop("device", None) if loads else None)
        self._state = state
        self._by_position = state is not None and options.pop("by_position", False)
        # The Model of each module, by the module's id, so that each module is inspected once.
        self._models: dict[int, Model] = {}
        # The models met so far, with their dotted names in the state. An optimizer looks up the
        # names of its parameters in these.
        self._named: list[tuple[str, list[Model]]] = []
        # The dotted name of each PerRank met so far, with a trailing dot.
        self._per_rank: tuple[str, ...] = ()

    def _models_of(self, parts: Sequence[Any]) -> list[Model]:
        modules = [module_of(part) for part in parts]
        for module in modules:
            if id(module) not in self._models:
                self._models[id(module)] = Model(module)
        return [self._models[id(module)] for module in modules]

    def _has_model(self, optimizer: Any) -> bool:
        """Whether the modules in the state have all the parameters of `optimizer`."""
        modules = [value for _, value in leaves(self._state) if isinstance(value, nn.Module)]
        known = _stepped_in(self._models_of(modules))
        return all(id(parameter) in known for parameter in named_parameters_of(optimizer))

    def _adapter(self, value: Any, name: str) -> Adapter | None:
        """The adapter for the live object at the dotted `name`, or None if `value` is not live."""
        if isinstance(value, Adapter):
            return value
        value = strip_framework(value)
        if isinstance(value, nn.Module | ModelState) or is_stage(value):
            models = self._models_of(value._parts if isinstance(value, ModelState) else [value])
            self._named.append((name, models))
            return ModelAdapter(self, name, models)
        if isinstance(value, OptimizerState):
            models = self._models_of(value._model._parts)
            optimizers = [strip_framework(optimizer) for optimizer in value._optimizers]
            return OptimizerAdapter(self, optimizers, lambda: _stepped_in(models))
        if isinstance(value, torch.optim.Optimizer):
            named, state = self._named, self._state
            # A container of optimizers, such as torchtitan's, has its own layout in its state_dict,
            # so it is saved like any other stateful object.
            is_container = isinstance(getattr(value, "optimizers", None), list)
            if is_container or (self._by_position and not self._has_model(value)):
                return StatefulAdapter(self, value)
            return OptimizerAdapter(self, [value], lambda: _find_names(value, named, state))
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return SchedulerAdapter(self, value)
        if isinstance(value, torch.Generator):
            return GeneratorAdapter(value)
        if TorchdataAdapter.takes(value):
            is_own = f"{name}.".startswith(self._per_rank)
            return TorchdataAdapter(value, None if is_own else self.communicator.size)
        return StatefulAdapter(self, value) if is_stateful(value) else None

    # The extension calls the methods below.

    def live(self, value: Any, name: str, loads: bool) -> tuple[Any, ...] | None:
        """Tells the extension what to make of an object that it does not know.

        The answer is one of:
            ("tensor", local, owner, sharding): a tensor or a shard. The last two may be None.
            ("parts", answers): several shards, each as the answer above.
            ("object", adapter): a live object.
            ("map", entries): a container, to be walked like a dict.
            ("per_rank",): a PerRank, which the extension then passes to `open_per_rank`.
            None: a plain value, which `values` encodes.
        """
        if value is BLANK:
            return None
        if loads:
            self.values.meet(value)
        if is_sharded_tensor(value):
            value = from_sharded_tensor(value)
        if isinstance(value, Sharded) and value._parts:
            return "parts", [self.live(part, name, loads) for part in value._parts]
        if isinstance(value, Sharded):
            if (local := unwrap(value.local)) is None:
                raise UnsupportedError(f"`Sharded` cannot hold a {type_name(value.local)}")
            return "tensor", local, value._owner, value._sharding
        if isinstance(value, torch.Tensor) and not is_sparse_or_quantized(value):
            if is_dtensor(value) or (local := unwrap(value)) is None:
                return "object", SubclassAdapter(value, shard_box_of(self, value))
            return "tensor", local, value, None
        if type(value) is dict and not name:
            return None
        if isinstance(value, PerRank):
            self._per_rank += (f"{name}.",)
            return ("per_rank",)
        if adapter := self._adapter(value, name):
            return "object", adapter
        # A module's state_dict gets an adapter for its versions, except as the root of a load.
        # There it selects among the saved keys, as any root dict does.
        if is_versioned(value) and (name or not loads):
            return "object", StateDictAdapter(self, value)
        entries = parts_of(value, loads)
        return None if entries is None else ("map", entries)

    refill = staticmethod(refill)
    unwrap = staticmethod(unwrap)

    def dtensor_type(self) -> Any:
        return if_imported("torch.distributed.tensor", "DTensor")

    def open_per_rank(self, own: PerRank) -> tuple[Any, int | None, int, Any]:
        """The value, key, OnResize number and `all` of a PerRank."""
        if own.on_resize not in _ON_RESIZE:
            raise ArgumentError(f"`on_resize` must be one of {_ON_RESIZE}, not {own.on_resize!r}")
        key = None if own.key is None else operator.index(own.key)
        return own.value, key, _ON_RESIZE.index(own.on_resize), own.all

    def end_source(self) -> None:
        """Forgets the models of a reshard's or scatter's source, before the target is walked."""
        self._named = []

    def finish_load(self) -> None:
        """Runs the work that adapters have put off until every object is restored."""
        while self.after_load:
            self.after_load.pop(0)()


def _stepped_in(models: Sequence[Model]) -> dict[int, SteppedTensor]:
    """The parameters of all `models`, by id. For a shared parameter, the first model's wins."""
    return {key: stepped for model in reversed(models) for key, stepped in model.stepped.items()}


def _find_names(
    optimizer: Any, named: Sequence[tuple[str, list[Model]]], state: object
) -> Mapping[int, SteppedTensor]:
    """Finds the names under which an optimizer's parameters are saved. Returns them by id.

    If a model has all the parameters, the names are those within the largest such model, such as
    "head.weight". Otherwise they are names in the whole state, such as "critic.head.weight".
    """
    wanted = {id(parameter) for parameter in named_parameters_of(optimizer)}
    # Sort by size and then by name, so that the order of the state's keys does not matter.
    candidates = [(name, _stepped_in(models)) for name, models in named]
    candidates.sort(key=lambda candidate: (-len(candidate[1]), candidate[0]))
    for _, stepped in candidates:
        if wanted <= stepped.keys():
            return stepped
    found = {
        id(value): SteppedTensor(value, [Member([name], value.shape)])
        for name, value in leaves(state)
        if id(value) in wanted
    }
    for name, stepped in reversed(candidates):
        for key, own in stepped.items():
            members = [replace(m, names=[dotted(name, n) for n in m.names]) for m in own.members]
            found[key] = replace(own, members=members)
    return found


@contextmanager
def open_call(
    state: object, options: dict[str, Any], ranks: Ranks | None = None, *, loads: bool = False
) -> Iterator[Call]:
    """Wraps a public call: makes its Call, and afterwards warns of tensors left without memory.

    Without `ranks`, the option `group` chooses them. `loads` says that the call fills `state`.
    """
    with in_engine():
        call = Call(ranks or ranks_of(options.pop("group", None)), state, options, loads)
        yield call
    if call.unfilled:
        more = len(call.unfilled) - _SHOWN_NAMES
        warn(
            f"the checkpoint does not fill {', '.join(map(repr, call.unfilled[:_SHOWN_NAMES]))}"
            f"{f' and {more} more' if more > 0 else ''}, which still have no memory"
        )

"""The adapter for optimizers, which `_dispatch` makes for each optimizer or OptimizerState.

State is saved by parameter name, in the layout that the C++ adapter has too:

    {"state": {name: {"step": ..., "exp_avg": ...}}, "settings": {name: {"lr": ...}}}

Settings are kept for each parameter and not for each group, so that ranks may hold different
parameters, and a load may group them differently. docs/format.md has the other keys, which wrappers
and third-party optimizers need. A load also takes torch's own layout: see `torch_layout`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardkeep._adapters.optimizer.load import OptimizerLoad
from shardkeep._adapters.optimizer.parameter_state import capture_state
from shardkeep._adapters.optimizer.placements import note_layouts
from shardkeep._adapters.optimizer.tables import (
    OptimizerTables,
    checkpoint_tree,
    parameters_of,
    root_of,
    settings_of,
)
from shardkeep._deferred_saves import can_hold
from shardkeep._errors import ArgumentError
from shardkeep._extension import core
from shardkeep._introspection import type_name
from shardkeep._models.parameters import Member, SteppedTensor
from shardkeep._state.adapter import CLASS_TOPIC, Adapter
from shardkeep._state.context import CallContext
from shardkeep._state.markers import holds_live_parts
from shardkeep._values.user_classes import name_of


def named_parameters_of(optimizer: Any) -> list[torch.Tensor]:
    """For each parameter of the optimizer, the model's parameter that gives it its name.

    That is the same tensor, except in a mixed-precision wrapper that steps float32 copies.
    """
    own = parameters_of(optimizer)
    halves, masters = (getattr(optimizer, f"fp{bits}_params", ()) for bits in (16, 32))
    if not isinstance(halves, list) or len(halves) != len(masters):
        return own
    of_master = dict(zip(map(id, masters), halves, strict=True))
    return [of_master.get(id(parameter), parameter) for parameter in own]


class OptimizerAdapter(Adapter):
    """Saves and loads one optimizer, or the several optimizers of an OptimizerState."""

    def __init__(
        self,
        call: CallContext,
        optimizers: Sequence[Any],
        find: Callable[[], Mapping[int, SteppedTensor]],
    ) -> None:
        """`find` returns the model's parameters by id.

        It is called later, since the model may come after the optimizer in the state.
        """
        self._call = call
        self._given = optimizers
        self._find_names = find
        self._stepped: dict[int, SteppedTensor] = {}
        self._optimizers: list[OptimizerTables] = []

    def _name_parameters(self) -> None:
        """Finds the name of every parameter, and takes each optimizer's state_dict apart."""
        known = self._find_names()
        for optimizer in self._given:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise ArgumentError(f"{type_name(optimizer)} is no optimizer")
            pairs = zip(parameters_of(optimizer), named_parameters_of(optimizer), strict=True)
            for i, (parameter, named) in enumerate(pairs):
                if (own := known.get(id(named))) is None:
                    raise ArgumentError(
                        f"parameter {i} of the optimizer is in no model here, and so has no name. "
                        "Put the model in the state, or use OptimizerState(model, optimizer)"
                    )
                is_own = named is parameter
                self._stepped[id(parameter)] = own if is_own else replace(own, parameter=parameter)
        self._optimizers = [OptimizerTables(optimizer, self._stepped) for optimizer in self._given]

    def capture(self) -> Any:
        self._name_parameters()
        notes = self.remarks.notes = []
        tables: dict[str, dict[str, Any]] = {}
        for optimizer in self._optimizers:
            stock = optimizer.is_stock
            for table in optimizer.tables:
                own, entries = tables.setdefault(table, {}), optimizer.entries(table)
                for key, stepped in optimizer.parameters(table).items():
                    own |= capture_state(stepped, entries.get(key), root_of(table), notes, stock)
            for name in optimizer.names()[:1]:
                notes.append((("settings", name), CLASS_TOPIC, name_of(type(optimizer.inner))))

        def copied(group: Any) -> dict[str, Any]:
            """A group's settings. Tensors are cloned, as a scheduler may change them mid-save."""
            own = settings_of(group)
            return {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in own.items()}

        def settings_for(group: Any, members: Sequence[Member]) -> dict[str, Any]:
            own, names = copied(group), [name for member in members for name in member.names]
            if not holds_live_parts(own):
                return dict.fromkeys(names, own)
            return {name: note_layouts(own, None, ("settings", name), notes) for name in names}

        shared = [
            note_layouts(o.shared(), None, ("shared", i), notes)
            for i, o in enumerate(self._optimizers)
        ]
        return checkpoint_tree(self._optimizers, tables, settings_for, copied, shared)

    def prepare(self, saved: core.Saved) -> Any:
        self._name_parameters()
        self._load = OptimizerLoad(self._call, self._optimizers, self._stepped, saved)
        return self._load.template(saved)

    def restore(self, loaded: Any) -> None:
        self._call.materializer.commit()
        self._load.restore(loaded)

    def stepped_parameters(self) -> list[Any]:
        if not all(map(can_hold, self._given)):
            return []
        self._call.deferred_optimizers += self._given
        return [
            member.part_of(own.parameter if own.shard is None else own.shard)
            for own in self._stepped.values()
            for member in own.members
            if not torch.nn.parameter.is_lazy(own.parameter)
        ]

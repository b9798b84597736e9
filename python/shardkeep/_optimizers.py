"""Optimizers, in the layout that the C++ adapter has too:

    {"state": {name: {"step": ..., "exp_avg": ...}}, "settings": {name: {"lr": ...}}}

Settings are kept for each parameter, so that ranks may hold different parameters, and a load may
have them grouped differently.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardkeep._errors import ArgumentError, MismatchError, UnsupportedError, in_engine
from shardkeep._fsdp import Member, Stepped
from shardkeep._kinds import is_instance, leaves, type_name
from shardkeep._moments import Moments, capture_state
from shardkeep._native import core
from shardkeep._objects import BLANK, Adapter

if TYPE_CHECKING:
    from shardkeep._call import Call

_NOT_SETTINGS = ("params", "param_names")


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _same(first: Any, second: Any) -> bool:
    def comparable(settings: Any) -> dict[str, Any]:
        return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in leaves(settings)}

    return comparable(first) == comparable(second)


class _Optimizer:
    """One optimizer, and the parameters that it has been given."""

    def __init__(self, optimizer: Any, stepped: Mapping[int, Stepped]) -> None:
        self.optimizer = optimizer
        # What has the state. That of ZeRO has only the parameters that this rank steps.
        self.inner = optimizer
        if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            if optimizer._overlap_with_ddp:
                raise UnsupportedError("ZeRO with overlap_with_ddp is not supported")
            self.inner = optimizer.optim
        self._stepped = stepped
        self.packed = dict(self.inner.state_dict())
        if not {"state", "param_groups"} <= self.packed.keys():
            raise UnsupportedError(f"the state_dict of {type_name(optimizer)} has another layout")
        # The key that each parameter has in the packed state.
        self.own = {
            key: stepped[id(parameter)]
            for group, packed in zip(
                self.inner.param_groups, self.packed["param_groups"], strict=True
            )
            for parameter, key in zip(group["params"], packed["params"], strict=True)
        }

    def groups(self) -> Iterator[tuple[dict[str, Any], list[Member]]]:
        for group in self.optimizer.param_groups:
            yield group, [m for p in group["params"] for m in self._stepped[id(p)].members]

    def shared(self) -> dict[str, Any]:
        """The state that belongs to no parameter."""
        rest = {k: v for k, v in self.packed.items() if k not in ("state", "param_groups")}
        loose = {k: v for k, v in self.packed["state"].items() if k not in self.own}
        return rest | ({"state": loose} if loose else {})

    def restore(self, state: dict[Any, Any], settings: Sequence[Any], shared: Any) -> None:
        groups = [
            packed | _settings_of(group) | new
            for packed, group, new in zip(
                self.packed["param_groups"], self.optimizer.param_groups, settings, strict=True
            )
        ]
        self.inner.load_state_dict(
            {**shared, "state": {**shared.get("state", {}), **state}, "param_groups": groups}
        )
        if self.inner is not self.optimizer:
            for group, new in zip(self.optimizer.param_groups, settings, strict=True):
                group.update(new)
        # load_state_dict casts tensors to their parameter's dtype and device, and mangles strings.
        for key, fields in state.items():
            taken = self.inner.state.get(self.own[key].parameter, {})
            for field in fields.keys() & taken.keys() - {"step"}:
                ours, theirs = fields[field], taken[field]
                if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
                    if theirs.is_meta or theirs.dtype != ours.dtype:
                        taken[field] = ours if theirs.is_meta else ours.to(theirs.device)
                elif isinstance(ours, str):
                    taken[field] = ours


class OptimizerAdapter(Adapter):
    def __init__(
        self, call: "Call", optimizers: Sequence[Any], find: Callable[[], Mapping[int, Stepped]]
    ) -> None:
        """`find` gives the model's parameters by their ids."""
        self._call = call
        self._given = optimizers
        self._find = find
        self._stepped: Mapping[int, Stepped] = {}
        self._optimizers: list[_Optimizer] = []
        self._moments: list[dict[Any, Moments]] = []
        self._names: dict[str, str] = {}

    def _open(self) -> None:
        self._stepped = self._find()
        for optimizer in self._given:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise ArgumentError(f"{type_name(optimizer)} is no optimizer")
            for i, parameter in enumerate(parameters_of(optimizer)):
                if id(parameter) not in self._stepped:
                    raise ArgumentError(
                        f"parameter {i} of the optimizer is in no model here, and so has no name. "
                        "Put the model in the state, or use OptimizerState(model, optimizer)"
                    )
        self._optimizers = [_Optimizer(optimizer, self._stepped) for optimizer in self._given]

    def _assemble(self, state: dict[str, Any], settings_of: Callable[[Any], Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        empty: dict[int, Any] = {}
        for optimizer in self._optimizers:
            for group, members in optimizer.groups():
                values = settings_of(group)
                settings |= {self._name_of(member): values for member in members}
                if not members:
                    empty[len(empty)] = values
        shared = {
            i: own for i, optimizer in enumerate(self._optimizers) if (own := optimizer.shared())
        }
        whole = {"state": state, "settings": settings, "empty_groups": empty, "shared": shared}
        # An empty one would be a blank, to be filled with what other ranks saved.
        return {key: part for key, part in whole.items() if part}

    def _name_of(self, member: Member) -> str:
        return self._names.get(member.names[0], member.names[0])

    def capture(self) -> Any:
        self._open()
        state: dict[str, Any] = {}
        for optimizer in self._optimizers:
            for key, stepped in optimizer.own.items():
                state |= capture_state(stepped, optimizer.packed["state"].get(key))
        return self._assemble(state, _settings_of)

    def prepare(self, saved: Sequence[core.SavedTensor]) -> Any:
        self._open()
        by_name: defaultdict[Any, dict[Any, core.SavedTensor | None]] = defaultdict(dict)
        for tensor in saved:
            if len(path := tensor.path) > 2 and path[0] == "state":
                by_name[path[1]][path[2]] = tensor if len(path) == 3 else None
            elif tensor.name.startswith("state."):
                # A flat format has only dotted names.
                name, _, field = tensor.name.removeprefix("state.").rpartition(".")
                by_name[name][field] = tensor
        # A tied parameter was saved under the name that came first then.
        self._names = {
            member.names[0]: next((n for n in member.names if n in by_name), member.names[0])
            for stepped in self._stepped.values()
            for member in stepped.members
        }
        self._moments = [
            {
                key: Moments(
                    stepped,
                    [self._name_of(member) for member in stepped.members],
                    optimizer.packed["state"].get(key),
                    by_name,
                    self._call.stand_ins,
                    optimizer.inner,
                )
                for key, stepped in optimizer.own.items()
            }
            for optimizer in self._optimizers
        ]
        state: dict[str, Any] = {}
        for moments in self._moments:
            for own in moments.values():
                state |= own.template
        return self._assemble(state, lambda _: BLANK)

    def _group_settings(self, members: Sequence[Member], settings: Mapping[str, Any]) -> Any:
        # A load may be told to leave out the settings, or some of them.
        names = [
            name for m in members if settings.get(name := self._name_of(m), BLANK) is not BLANK
        ]
        for name in names[1:]:
            if not _same(settings[names[0]], settings[name]):
                raise MismatchError(
                    f"{names[0]!r} and {name!r} share a group, but were saved with the settings "
                    f"{settings[names[0]]} and {settings[name]}"
                )
        return settings[names[0]] if names else BLANK

    def restore(self, loaded: Any) -> None:
        self._call.stand_ins.commit()
        state, settings = loaded.get("state", {}), loaded.get("settings", {})
        empty = iter(loaded.get("empty_groups", {}).values())
        for i, (optimizer, moments) in enumerate(zip(self._optimizers, self._moments, strict=True)):
            groups = [
                self._group_settings(members, settings) if members else next(empty)
                for _, members in optimizer.groups()
            ]
            groups = [{} if group is BLANK else group for group in groups]
            fields = {key: own.restored(state, settings) for key, own in moments.items()}
            optimizer.restore(
                {key: own for key, own in fields.items() if own},
                groups,
                loaded.get("shared", {}).get(i, {}),
            )
            if any("lr" in group for group in groups):
                self._call.optimizers_with_settings.add(id(optimizer.optimizer))

    def stepped_parameters(self) -> list[Any]:
        steppers = [_stepper_of(optimizer) for optimizer in self._given]
        if not all(hasattr(stepper, "_optimizer_step_pre_hooks") for stepper in steppers):
            return []
        self._call.deferred_optimizers += steppers
        stepped = [self._stepped[id(p)] for given in self._given for p in parameters_of(given)]
        return [
            member.part_of(own.parameter if own.shard is None else own.shard)
            for own in stepped
            for member in own.members
            if not torch.nn.parameter.is_lazy(own.parameter)
        ]


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _stepper_of(optimizer: Any) -> Any:
    """A wrapper, such as Accelerate's, has no hooks, and leaves the step to the one within."""
    if hasattr(optimizer, "_optimizer_step_pre_hooks") or not hasattr(optimizer, "optimizer"):
        return optimizer
    return _stepper_of(optimizer.optimizer)


# The saves that the next step of each optimizer waits for. One that is here has the hook.
_unstaged: weakref.WeakKeyDictionary[Any, list[core.SaveHandle]] = weakref.WeakKeyDictionary()


def _wait_staged(optimizer: Any, _args: Any, _kwargs: Any) -> None:
    saves = _unstaged.get(optimizer, [])
    while saves:
        with in_engine():
            saves[-1].wait_staged()
        saves.pop()


def hold_steps(optimizers: Sequence[Any], save: core.SaveHandle) -> None:
    """Makes the next step of each optimizer wait until a deferred save has its copy."""
    for optimizer in optimizers:
        if optimizer not in _unstaged:
            optimizer.register_step_pre_hook(_wait_staged)
        _unstaged.setdefault(optimizer, []).append(save)

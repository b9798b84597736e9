"""Optimizers, in the layout that the C++ adapter has too:

    {"state": {name: {"step": ..., "exp_avg": ...}}, "settings": {name: {"lr": ...}}}

Settings are kept for each parameter, so that ranks may hold different parameters, and a load may
have them grouped differently. A load also takes torch's own layout, which has "param_groups", and
names parameters or goes by their positions.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardkeep._errors import ArgumentError, MismatchError, UnsupportedError, in_engine
from shardkeep._fsdp import Member, Stepped
from shardkeep._kinds import is_instance, leaves, type_name
from shardkeep._moments import Moments, SavedState, capture_state
from shardkeep._native import core
from shardkeep._objects import BLANK, Adapter

if TYPE_CHECKING:
    from shardkeep._call import Call

_NOT_SETTINGS = ("params", "param_names")


def _settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _copied_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """A scheduler may change a tensor among them while a deferred save is under way."""
    settings = _settings_of(group)
    return {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in settings.items()}


def _uncast(ours: Any, theirs: Any) -> Any:
    """load_state_dict casts tensors to their parameter's dtype and device, and mangles strings."""
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        if theirs.is_meta:
            return ours
        return theirs if theirs.dtype == ours.dtype else ours.to(theirs.device)
    if type(ours) is not type(theirs):
        return theirs
    if isinstance(ours, dict):
        return {
            k: _uncast(ours[k], v) if k in ours and k != "step" else v for k, v in theirs.items()
        }
    if type(ours) in (list, tuple) and len(ours) == len(theirs):
        return type(ours)(map(_uncast, ours, theirs))
    return ours if isinstance(ours, str) else theirs


def _same(first: Any, second: Any) -> bool:
    def comparable(settings: Any) -> dict[str, Any]:
        return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in leaves(settings)}

    return comparable(first) == comparable(second)


def _group_settings(members: Sequence[Member], settings: Mapping[str, Any]) -> Any:
    names = [name for member in members for name in member.names if name in settings]
    for name in names[1:]:
        if settings[name] is not settings[names[0]] and not _same(
            settings[names[0]], settings[name]
        ):
            raise MismatchError(
                f"{names[0]!r} and {name!r} share a group, but were saved with the settings "
                f"{settings[names[0]]} and {settings[name]}"
            )
    return settings[names[0]] if names else {}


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
        before = [_settings_of(group) for group in self.optimizer.param_groups]
        groups = [
            packed | old | new
            for packed, old, new in zip(self.packed["param_groups"], before, settings, strict=True)
        ]
        self.inner.load_state_dict(
            {**shared, "state": {**shared.get("state", {}), **state}, "param_groups": groups}
        )
        for group, old, new in zip(self.optimizer.param_groups, before, settings, strict=True):
            if self.inner is not self.optimizer:
                group.update(new)
            for key, value in old.items():
                # The trainer, or a CUDA graph, may hold on to it.
                if isinstance(value, torch.Tensor) and value.numel() == 1 and key in group:
                    group[key] = value.fill_(float(group[key]))
        for key, fields in state.items():
            if (parameter := self.own[key].parameter) in self.inner.state:
                self.inner.state[parameter] = _uncast(fields, self.inner.state[parameter])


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
        self._positions: dict[str, Any] = {}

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

    def _assemble(
        self,
        state: dict[Any, Any],
        settings_of: Callable[[Any], Any],
        names_of: Callable[[Member], Sequence[str]],
    ) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        empty: dict[int, Any] = {}
        for group, members in self._groups():
            values = settings_of(group)
            settings |= {name: values for member in members for name in names_of(member)}
            if not members:
                empty[len(empty)] = values
        shared = {i: own for i, each in enumerate(self._optimizers) if (own := each.shared())}
        whole = {"state": state, "settings": settings, "empty_groups": empty, "shared": shared}
        # An empty one would be a blank, to be filled with what other ranks saved.
        return {key: part for key, part in whole.items() if part}

    def _groups(self) -> list[tuple[dict[str, Any], list[Member]]]:
        return [group for optimizer in self._optimizers for group in optimizer.groups()]

    def capture(self) -> Any:
        self._open()
        state: dict[str, Any] = {}
        for optimizer in self._optimizers:
            for key, stepped in optimizer.own.items():
                state |= capture_state(stepped, optimizer.packed["state"].get(key))
        return self._assemble(state, _copied_settings, lambda member: member.names)

    def _in_order(self) -> list[Stepped]:
        return [self._stepped[id(p)] for given in self._given for p in parameters_of(given)]

    def _number_parameters(self) -> None:
        given = self._in_order()
        if any(len(stepped.members) > 1 for stepped in given):
            raise UnsupportedError(
                "it was saved by position, which FSDP1 keeps only with use_orig_params=True"
            )
        self._positions = {stepped.members[0].names[0]: i for i, stepped in enumerate(given)}

    def _keys_of(self, member: Member) -> Sequence[Any]:
        """DCP makes a string of a position."""
        position = self._positions.get(member.names[0])
        return member.names if position is None else (position, str(position))

    def prepare(self, saved: core.Saved) -> Any:
        self._open()
        tensors = SavedState(saved)
        has_groups = saved.has("param_groups")
        self._positions = {}
        if has_groups and any(str(key).isdigit() for key in tensors.fields):
            self._number_parameters()
        self._moments = [
            {
                key: Moments(
                    stepped,
                    [self._keys_of(member) for member in stepped.members],
                    optimizer.packed["state"].get(key),
                    tensors,
                    self._call.stand_ins,
                    optimizer.inner,
                )
                for key, stepped in optimizer.own.items()
            }
            for optimizer in self._optimizers
        ]
        state: dict[Any, Any] = {}
        for moments in self._moments:
            for own in moments.values():
                state |= own.template
        if has_groups:
            return {"param_groups": BLANK} | ({"state": state} if state else {})

        def names_of(member: Member) -> Sequence[str]:
            """A tied parameter needs to have been saved under only one of them."""
            tied = len(member.names) > 1
            return [n for n in member.names if tied and saved.has("settings", n)] or member.names[
                :1
            ]

        return self._assemble(state, lambda _: BLANK, names_of)

    def _spread(self, groups: Any) -> dict[str, Any]:
        """The settings by name, from torch's `param_groups`."""
        settings: dict[Any, Any] = {}
        for key, group in groups.items() if isinstance(groups, dict) else enumerate(groups):
            if isinstance(key, str):
                # From DCP's flatten_optimizer_state_dict.
                name, _, setting = key.rpartition(".")
                settings.setdefault(name, {})[setting] = group
            else:
                settings |= dict.fromkeys(group.get("params", ()), _settings_of(group))
        if all(isinstance(key, str) for key in settings):
            return settings
        self._number_parameters()
        if len(settings) != len(self._positions):
            raise MismatchError(
                f"it was saved by position, with {len(settings)} parameters, and has "
                f"{len(self._positions)}"
            )
        return dict(zip(self._positions, settings.values(), strict=True))

    def restore(self, loaded: Any) -> None:
        self._call.stand_ins.commit()
        # A load may be told to leave out the settings, or some of them.
        settings = {k: v for k, v in loaded.get("settings", {}).items() if v is not BLANK}
        if loaded.get("param_groups", BLANK) is not BLANK:
            settings = self._spread(loaded["param_groups"])
        empty = ({} if own is BLANK else own for own in loaded.get("empty_groups", {}).values())
        for i, (optimizer, moments) in enumerate(zip(self._optimizers, self._moments, strict=True)):
            groups = [
                _group_settings(members, settings) if members else next(empty, {})
                for _, members in optimizer.groups()
            ]
            with torch.inference_mode(False):
                state = {}
                for key, own in moments.items():
                    known = any(n in settings for m in optimizer.own[key].members for n in m.names)
                    if fields := own.restored(loaded.get("state", {}), known):
                        state[key] = fields
                optimizer.restore(state, groups, loaded.get("shared", {}).get(i, {}))
            if any("lr" in group for group in groups):
                self._call.optimizers_with_settings.add(id(optimizer.optimizer))

    def stepped_parameters(self) -> list[Any]:
        steppers = [_stepper_of(optimizer) for optimizer in self._given]
        if not all(hasattr(stepper, "_optimizer_step_pre_hooks") for stepper in steppers):
            return []
        self._call.deferred_optimizers += steppers
        return [
            member.part_of(own.parameter if own.shard is None else own.shard)
            for own in self._in_order()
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

"""Takes an optimizer's state_dict apart for a save, and puts it together again for a load.

The pieces are tables, which have an entry for each parameter; the settings of each group; and
shared state, which belongs to no parameter. The optimizer's `adapter` and `load` use this module.
"""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardkeep._errors import UnsupportedError
from shardkeep._introspection import is_instance
from shardkeep._models.custom_code import has_hooks, overrides
from shardkeep._models.frameworks import groups_of
from shardkeep._models.parameters import Member, SteppedTensor

# The name of the main table: `state_dict()["state"]` of the optimizer, or of the optimizer inside a
# wrapper.
MAIN = "state"
_NOT_SETTINGS = ("params", "param_names")


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def root_of(table: str) -> tuple[str, ...]:
    """The path of a table in the checkpoint, from the optimizer."""
    return (MAIN,) if table == MAIN else ("tables", table)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters of a parameter group, such as "lr"."""
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


def _undo_casts(ours: Any, theirs: Any) -> Any:
    """Repairs an entry that load_state_dict has made `theirs` from the loaded `ours`.

    torch casts floating state to its parameter's dtype, which would round float32 moments of a
    bfloat16 weight. It also turns a string into other text. Its choice of device is kept.
    """
    if ours is theirs:
        return ours
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        if theirs.is_meta:
            return ours
        return theirs if theirs.dtype == ours.dtype else ours.to(theirs.device)
    if type(ours) is not type(theirs):
        return theirs
    if isinstance(ours, dict):
        return {
            k: _undo_casts(ours[k], v) if k in ours and k != "step" else v
            for k, v in theirs.items()
        }
    if type(ours) in (list, tuple, deque) and len(ours) == len(theirs):
        items = map(_undo_casts, ours, theirs)
        return deque(items, ours.maxlen) if type(ours) is deque else type(ours)(items)
    return ours if isinstance(ours, str) else theirs


def _as_range(numbers: Sequence[Any]) -> Sequence[Any]:
    """`numbers` as a range, if they are consecutive.

    torch's load_state_dict searches a group's "params" for each tensor. In a list, that takes
    quadratic time.
    """
    first = numbers[0] if numbers and type(numbers[0]) is int else 0
    run = range(first, first + len(numbers))
    return run if numbers == list(run) else numbers


def _is_keyed_by_index(value: Any) -> bool:
    """Whether `value` is a dict whose keys are (group index, index of a parameter in the group)."""
    keys = value if isinstance(value, dict) else ()
    return bool(keys) and all(type(k) is tuple and list(map(type, k)) == [int, int] for k in keys)


class OptimizerTables:
    """One optimizer's state_dict, seen as tables.

    An ordinary optimizer has one table. A wrapper may have several, under these names:
        "state": torch's usual table, at the top or else in the first nested state_dict.
        "KEY/state": the table of another state_dict that is nested under KEY.
        "KEY": a dict under KEY whose keys are (group index, parameter index).
    """

    def __init__(self, optimizer: Any, stepped: Mapping[int, SteppedTensor]) -> None:
        self.optimizer = optimizer
        # The optimizer that holds the state. For ZeroRedundancyOptimizer that is the local
        # optimizer inside it, which has only the parameters that this rank steps.
        self.inner = optimizer
        if is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            if optimizer._overlap_with_ddp:
                raise UnsupportedError("ZeRO with overlap_with_ddp is not supported")
            self.inner = optimizer.optim
        # Whether the optimizer steps with torch's own code, so that its fields are known. LBFGS
        # does not count, since it keeps the state of all parameters under the first.
        is_torchs = type(self.inner).step.__module__.startswith("torch.optim.")
        self.is_stock = is_torchs and not isinstance(self.inner, torch.optim.LBFGS)
        self._stepped = stepped
        self._whole = dict(self.inner.state_dict())
        self._nested = [key for key, value in self._whole.items() if self._is_layout(value)]
        is_top = self._is_layout(self._whole)
        # The key of the nested state_dict that has the main table.
        self._main_key = self._nested.pop(0) if self._nested and not is_top else None
        self._main = self._whole[self._main_key] if self._main_key is not None else self._whole
        self.has_main = is_top or self._main_key is not None
        self.tables = [MAIN] * self.has_main + [f"{key}/{MAIN}" for key in self._nested]
        self.tables += [key for key, value in self._whole.items() if _is_keyed_by_index(value)]
        # Whether the program's own code sees the state before torch has loaded it.
        self.sees_saved_state = overrides(self.inner, "load_state_dict") or has_hooks(
            self.inner, "_optimizer_load_state_dict_pre_hooks"
        )
        # Whether the program's own code takes any part in load_state_dict.
        self.loads_in_its_own_way = self.sees_saved_state or has_hooks(
            self.inner, "_optimizer_load_state_dict_post_hooks"
        )

    def _is_layout(self, value: Any) -> bool:
        """Whether `value` is a state_dict in torch's layout, with this optimizer's groups."""
        if not isinstance(value, Mapping) or not {MAIN, "param_groups"} <= value.keys():
            return False
        sizes = [len(group["params"]) for group in groups_of(self.inner)]
        return [len(group["params"]) for group in value["param_groups"]] == sizes

    def _layout_of(self, table: str) -> Any:
        """The state_dict that contains `table`. None for a table that is keyed by indices."""
        if table == MAIN:
            return self._main
        key = table.removesuffix(f"/{MAIN}")
        return self._whole[key] if key in self._nested else None

    def parameters(self, table: str) -> dict[Any, SteppedTensor]:
        """The optimizer's parameters, by the key that each has in `table`."""
        layout = self._layout_of(table)
        return {
            (g, i) if layout is None else layout["param_groups"][g]["params"][i]: self._stepped[
                id(p)
            ]
            for g, group in enumerate(groups_of(self.inner))
            for i, p in enumerate(group["params"])
        }

    def entries(self, table: str) -> Mapping[Any, Any]:
        """The live contents of `table`, with the same keys as `parameters`."""
        layout = self._layout_of(table)
        return self._whole.get(table) or {} if layout is None else layout[MAIN]

    def groups(self) -> Iterator[tuple[dict[str, Any], list[Member]]]:
        """Yields each parameter group, with the named parameters in it."""
        for group in groups_of(self.optimizer) if self.has_main else ():
            yield group, [m for p in group["params"] for m in self._stepped[id(p)].members]

    def names(self) -> list[str]:
        return [n for _, members in self.groups() for member in members for n in member.names]

    def _rest_of(self, table: str, *without: str) -> dict[str, Any]:
        """The state_dict around `table`, less its parameters' entries and the keys `without`."""
        layout, own = self._layout_of(table), self.parameters(table)
        rest = {key: value for key, value in layout.items() if key not in (MAIN, *without)}
        loose = {key: value for key, value in layout[MAIN].items() if key not in own}
        return rest | ({MAIN: loose} if loose else {})

    def shared(self) -> dict[str, Any]:
        """The state that belongs to no parameter, such as a wrapper's step count."""
        rest = dict(self._whole)
        if self._main_key is not None:
            del rest[self._main_key]
            if own := self._rest_of(MAIN, "param_groups"):
                rest[self._main_key] = own
        elif self.has_main:
            rest = self._rest_of(MAIN, "param_groups")
        rest |= {key: self._rest_of(f"{key}/{MAIN}") for key in self._nested}
        return {key: value for key, value in rest.items() if key == MAIN or key not in self.tables}

    def _state_dict(self, tables: Mapping[str, Any], groups: Any, shared: Any) -> dict[str, Any]:
        """Puts loaded tables, groups and shared state together as the optimizer's state_dict."""
        whole = dict(shared)
        for table, entries in tables.items():
            if self._layout_of(table) is None:
                whole[table] = entries
                continue
            key = self._main_key if table == MAIN else table.removesuffix(f"/{MAIN}")
            layout = whole if key is None else whole.setdefault(key, {})
            layout[MAIN] = {**layout.get(MAIN, {}), **entries}
            if table == MAIN:
                layout["param_groups"] = groups
        return whole

    def restore(self, tables: Mapping[str, Any], settings: Sequence[Any], shared: Any) -> None:
        """Calls the optimizer's load_state_dict. `settings` has each group's loaded settings."""
        before = [settings_of(group) for group, _ in self.groups()]
        packed = self._main["param_groups"] if self.has_main else []
        groups = [own | old | new for own, old, new in zip(packed, before, settings, strict=True)]
        if not self.sees_saved_state:
            groups = [group | {"params": _as_range(group["params"])} for group in groups]
        with warnings.catch_warnings():
            # torch 2.16 warns of casts that are undone below, or by the optimizer's own code.
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            self.inner.load_state_dict(self._state_dict(tables, groups, shared))
        for (group, _), old, new in zip(self.groups(), before, settings, strict=True):
            if self.inner is not self.optimizer:
                group.update(new)
            for key, value in old.items():
                # A setting that is a tensor, such as "lr", stays the same tensor, since the trainer
                # or a CUDA graph may refer to it.
                if type(value) is torch.Tensor and value.numel() == 1 and key in group:
                    group[key] = value.fill_(float(group[key]))
        if self.loads_in_its_own_way:
            self._keep_off_meta(tables)
            return
        for key, stepped in self.parameters(MAIN).items():
            if key in tables[MAIN] and stepped.parameter in self.inner.state:
                theirs = self.inner.state[stepped.parameter]
                self.inner.state[stepped.parameter] = _undo_casts(tables[MAIN][key], theirs)

    def _keep_off_meta(self, tables: Mapping[str, Any]) -> None:
        """Puts back the state that load_state_dict has moved to a parameter's meta device."""
        for key, stepped in self.parameters(MAIN).items() if self.has_main else ():
            if stepped.parameter.is_meta and key in tables[MAIN]:
                self.inner.state[stepped.parameter] = tables[MAIN][key]


def checkpoint_tree(
    optimizers: Sequence[OptimizerTables],
    tables: Mapping[str, Any],
    settings_for: Callable[[Any, Sequence[Member]], dict[str, Any]],
    empty_group: Callable[[Any], Any],
    shared: Sequence[Any],
) -> dict[str, Any]:
    """The tree that a checkpoint has for these optimizers, for a save or as a template.

    `settings_for(group, members)` gives a group's entries under "settings", and
    `empty_group(group)` the entry for a group without parameters.
    """
    groups = [group for optimizer in optimizers for group in optimizer.groups()]
    whole = {
        MAIN: tables.get(MAIN),
        "settings": {k: v for group in groups for k, v in settings_for(*group).items()},
        "empty_groups": dict(enumerate(empty_group(g) for g, members in groups if not members)),
        "shared": {i: own for i, own in enumerate(shared) if own},
        "tables": {name: own for name, own in tables.items() if own and name != MAIN},
    }
    # Leave out empty parts. In a template, an empty dict would take what other ranks saved.
    return {key: part for key, part in whole.items() if part}

"""Loads optimizers, from Shardkeep's layout or from torch's.

A fresh optimizer has no state to fill, so the template is built from what the checkpoint holds.
`OptimizerAdapter` makes an `OptimizerLoad`, which leaves each parameter to a `ParameterLoad`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from shardkeep._adapters.class_checks import check_fields, check_settings, is_same_algorithm
from shardkeep._adapters.optimizer.parameter_state import ParameterLoad, SavedTable
from shardkeep._adapters.optimizer.placements import SavedLayouts
from shardkeep._adapters.optimizer.tables import (
    MAIN,
    OptimizerTables,
    checkpoint_tree,
    parameters_of,
    root_of,
)
from shardkeep._adapters.optimizer.torch_layout import TorchLayout
from shardkeep._adapters.templates import Keys, SavedNode
from shardkeep._errors import MismatchError
from shardkeep._extension import core
from shardkeep._introspection import SCALARS, leaves, local_of
from shardkeep._models.frameworks import groups_of
from shardkeep._models.parameters import Member, SteppedTensor
from shardkeep._state.adapter import BLANK, CLASS_TOPIC
from shardkeep._state.context import CallContext


def _is_simple(values: Collection[Any]) -> bool:
    """Whether `values` are all scalars or tuples of those, which `==` can compare."""
    others = [value for value in values if type(value) not in SCALARS]
    return all(type(value) is tuple and SCALARS.issuperset(map(type, value)) for value in others)


def _same_settings(first: Any, second: Any) -> bool:
    """Whether two dicts of settings are equal, comparing tensors and arrays by value."""

    def comparable(settings: Any) -> dict[str, Any]:
        own = {k: local_of(v) for k, v in leaves(settings)}
        return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in own.items()}

    return repr(sorted(comparable(first).items())) == repr(sorted(comparable(second).items()))


def _group_settings(members: Sequence[Member], settings: Mapping[str, Any]) -> Any:
    """The saved settings for a live group. All its `members` must have been saved with the same."""
    names = [name for member in members for name in member.names if name in settings]
    first = settings[names[0]] if names else {}
    is_simple = _is_simple(first.values())
    for name in names[1:]:
        own = settings[name]
        if own is first or (is_simple and _is_simple(own.values()) and own == first):
            continue
        if not _same_settings(first, own):
            raise MismatchError(
                f"{names[0]!r} and {name!r} share a group, but were saved with the settings "
                f"{first} and {own}"
            )
    return first


class OptimizerLoad:
    """The load of one adapter's optimizers: `template` prepares it, and `restore` finishes it."""

    def __init__(
        self,
        call: CallContext,
        optimizers: Sequence[OptimizerTables],
        stepped: Mapping[int, SteppedTensor],
        saved: core.Saved,
    ) -> None:
        self._call = call
        self._optimizers = optimizers
        self._layouts = SavedLayouts(call, saved)
        self._torch_layout = None
        if saved.has("param_groups"):
            self._torch_layout = TorchLayout(saved, [own.optimizer for own in optimizers], stepped)
        # For each optimizer, the load of each parameter, by table and by the parameter's key there.
        self._moments: list[dict[str, dict[Any, ParameterLoad]]] = []
        # Only for torch's layout: the top-level keys that hold shared state. For "state", the list
        # has the keys within it that are no parameter's.
        self._shared_keys: dict[str, list[Any]] | None = None

    def _check_class(
        self, saved: core.Saved, optimizer: OptimizerTables, table: SavedTable
    ) -> None:
        """Refuses another algorithm's state, by its saved class or its settings and fields."""
        inner, names = optimizer.inner, optimizer.names()
        own = set(names)
        known = [
            is_same_algorithm(str(kind), type(inner), self._call.classes)
            for path, topic, kind in saved.notes()
            if topic == CLASS_TOPIC and path[:1] == ("settings",) and path[-1] in own
        ]
        if not names or (known and all(known)):
            return
        if self._torch_layout is not None:
            check_settings(optimizer.optimizer, self._torch_layout.settings, ())
        else:
            settings = {str(steps[0]) for steps, _ in saved.leaves("settings", names[0]) if steps}
            group = groups_of(optimizer.optimizer)[0]
            left_out = [key for key in group if saved.leaves_out("settings", names[0], key)]
            check_settings(optimizer.optimizer, settings, left_out)
        members = (member for _, members in optimizer.groups() for member in members)
        key = next((k for m in members for k in self._keys_of(m) if table.fields.get(k)), None)
        if key is not None and optimizer.is_stock:
            check_fields(inner, table.fields[key], lambda f: saved.leaves_out(MAIN, key, f))

    def _keys_of(self, member: Member) -> Sequence[Any]:
        """The keys that a parameter's state may be saved under: its names, or else its position.

        DCP saves a position as a string.
        """
        layout = self._torch_layout
        position = None if layout is None else layout.positions.get(member.names[0])
        return member.names if position is None else (position, str(position))

    def _prepare_tables(self, saved: core.Saved) -> dict[str, dict[Any, Any]]:
        """Makes a ParameterLoad for each parameter in each table. Returns each table's template."""
        tensors = saved.tensors()
        main = SavedTable(saved, tensors, root_of(MAIN))
        if self._torch_layout is not None and any(str(key).isdigit() for key in main.fields):
            self._torch_layout.number_parameters()
        others = dict.fromkeys(str(steps[0]) for steps, _ in saved.leaves("tables") if steps)
        found = {MAIN: main} | {name: SavedTable(saved, tensors, root_of(name)) for name in others}
        templates: dict[str, dict[Any, Any]] = {name: {} for name in found}
        for optimizer in self._optimizers:
            self._check_class(saved, optimizer, main)
            if optimizer.loads_in_its_own_way:
                optimizer.tables += [name for name in others if name not in optimizer.tables]
            self._moments.append({})
            for name in optimizer.tables:
                table = found.get(name) or SavedTable(saved, (), root_of(name))
                entries = optimizer.entries(name)
                own = self._moments[-1][name] = {}
                for key, stepped in optimizer.parameters(name).items():
                    keys = [self._keys_of(member) for member in stepped.members]
                    own[key] = ParameterLoad(
                        stepped, keys, entries.get(key), table, self._call, self._layouts, optimizer
                    )
                    templates.setdefault(name, {}).update(own[key].template)
        return templates

    def _shared_template(
        self, saved: core.Saved, optimizer: OptimizerTables, root: Keys
    ) -> dict[Any, Any]:
        """The template for the state at `root` that belongs to no parameter."""
        live, like = optimizer.shared(), next(iter(parameters_of(optimizer.inner)), torch.empty(0))
        node = SavedNode.of(saved, *root) or SavedNode()
        if not root:
            # In torch's layout, shared state lies beside the parameters' state. Take only the keys
            # that this optimizer has, and the entries of "state" that are no positions.
            state = node.children.get(MAIN, SavedNode()).children if self._by_position() else {}
            loose = {key: child for key, child in state.items() if not str(key).isdigit()}
            node.children = {k: v for k, v in node.children.items() if k in live and k != MAIN}
            node.children |= {MAIN: SavedNode(children=loose)} if loose else {}
        with torch.inference_mode(False):
            own = self._layouts.template(node, live, root, like, is_own=False)
        absent = {k: v for k, v in live.items() if k != MAIN and k not in node.children}
        return absent | (own if isinstance(own, dict) else {})

    def _by_position(self) -> bool:
        return self._torch_layout is not None and bool(self._torch_layout.positions)

    def template(self, saved: core.Saved) -> Any:
        with torch.inference_mode(False):
            tables = self._prepare_tables(saved)
        # Shardkeep's own export in torch's layout keeps shared state under "shared".
        if self._torch_layout is not None and saved.has("shared"):
            ours = {i: own for i, own in enumerate(self._shared_templates(saved)) if own}
            whole = {MAIN: tables[MAIN], "shared": ours}
            return {key: part for key, part in whole.items() if part} | {"param_groups": BLANK}
        if self._torch_layout is not None:
            shared = self._shared_template(saved, self._optimizers[0], ())
            self._shared_keys = {k: list(own) if k == MAIN else [] for k, own in shared.items()}
            state = shared.pop(MAIN, {}) | tables[MAIN]
            return shared | {"param_groups": BLANK} | ({MAIN: state} if state else {})
        has_placements = self._layouts.has_placements("settings")

        def blank_for(name: str, group: Any) -> Any:
            """BLANK for a parameter's settings, or a full template if settings hold DTensors."""
            node = SavedNode.of(saved, "settings", name) if has_placements else None
            if node is None:
                return BLANK
            return self._layouts.template(node, None, ("settings", name), group["params"][0], False)

        def settings_for(group: Any, members: Sequence[Member]) -> dict[str, Any]:
            """The template for a group's settings. A tied parameter needs only one saved name."""
            names = []
            for own in (member.names for member in members):
                names += [n for n in own if len(own) > 1 and saved.has("settings", n)] or own[:1]
            return {name: blank_for(name, group) for name in names}

        return checkpoint_tree(
            self._optimizers, tables, settings_for, lambda _: BLANK, self._shared_templates(saved)
        )

    def _shared_templates(self, saved: core.Saved) -> list[dict[Any, Any]]:
        numbered = enumerate(self._optimizers)
        return [self._shared_template(saved, own, ("shared", i)) for i, own in numbered]

    def _loaded_shared(self, loaded: Any, i: int) -> Any:
        """The loaded shared state of the `i`th optimizer."""
        if self._shared_keys is None:
            return self._layouts.for_optimizer(loaded.get("shared", {}).get(i, {}))
        own = {
            key: {k: loaded[MAIN][k] for k in loose} if key == MAIN else loaded[key]
            for key, loose in (self._shared_keys.items() if i == 0 else ())
        }
        return self._layouts.for_optimizer(own)

    def restore(self, loaded: Any) -> None:
        # Settings that the load's options left out are still BLANK, and keep their live values.
        settings = {k: v for k, v in loaded.get("settings", {}).items() if v is not BLANK}
        if self._layouts.has_placements("settings"):
            settings = self._layouts.for_optimizer(settings)
        if self._torch_layout is not None and loaded["param_groups"] is not BLANK:
            settings = self._torch_layout.settings_by_name(loaded["param_groups"])
        empty = ({} if own is BLANK else own for own in loaded.get("empty_groups", {}).values())
        for i, (optimizer, moments) in enumerate(zip(self._optimizers, self._moments, strict=True)):
            groups = [
                _group_settings(members, settings) if members else next(empty, {})
                for _, members in optimizer.groups()
            ]
            tables: dict[str, dict[Any, Any]] = {}
            with torch.inference_mode(False):
                for name, by_key in moments.items():
                    table = (loaded if name == MAIN else loaded.get("tables", {})).get(name, {})
                    entries = {key: own.restored(table, settings) for key, own in by_key.items()}
                    tables[name] = {key: own for key, own in entries.items() if own is not None}
                optimizer.restore(tables, groups, self._loaded_shared(loaded, i))
            self._call.has_rates[id(optimizer.optimizer)] = any("lr" in group for group in groups)

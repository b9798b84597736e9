"""The `_metadata` of a state_dict, which has each module's version. It is saved as notes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from shardkeep._extension import core
from shardkeep._state.adapter import Note

_TOPIC = "module"
_FIRST = {"version": 1}


def is_versioned(value: object) -> bool:
    """Whether it is the state_dict of a module."""
    return type(value) is OrderedDict and bool(value) and "_metadata" in vars(value)


def notes_of(metadata: Mapping[str, Any]) -> list[Note]:
    """`metadata` is by the modules' dotted names. The root's note says that the rest are known."""
    own = {"": _FIRST} | {n: entry for n, entry in metadata.items() if not n or entry != _FIRST}
    return [((name,) if name else (), _TOPIC, dict(entry)) for name, entry in own.items()]


def saved_metadata(saved: core.Saved, names: Iterable[str]) -> dict[str, Any] | None:
    """For the modules of these names. None if the checkpoint's format leaves that open."""
    noted = {".".join(map(str, at)): entry for at, topic, entry in saved.notes() if topic == _TOPIC}
    if not noted and saved.versions == "unknown":
        return None
    rest = _FIRST if noted or saved.versions == "first" else {}
    return {name: dict(noted.get(name, rest)) for name in names}


def modules_in(keys: Iterable[Any]) -> list[str]:
    """The names of the modules that these keys of a state_dict lie in."""
    names = {"": None}
    for key in keys:
        name = str(key)
        while (name := name.rpartition(".")[0]) not in names:
            names[name] = None
    return list(names)


def attach(tree: Any, notes: Iterable[Note]) -> Any:
    """Makes each state_dict of a whole state one that load_state_dict can tell the versions of."""
    noted = {path: entry for path, topic, entry in notes if topic == _TOPIC}
    by_holder: defaultdict[tuple[Any, ...], dict[str, Any]] = defaultdict(dict)
    for path, entry in noted.items():
        if type(_at(tree, path)) is dict:
            by_holder[path][""] = entry
        elif path:
            by_holder[path[:-1]][str(path[-1])] = entry
    for path, entries in sorted(by_holder.items(), key=lambda item: -len(item[0])):
        holder = _at(tree, path)
        if type(holder) is not dict or "" not in entries:
            continue
        versioned: Any = OrderedDict(holder)
        versioned._metadata = OrderedDict({n: dict(_FIRST) for n in modules_in(holder)} | entries)
        if not path:
            return versioned
        if isinstance(parent := _at(tree, path[:-1]), dict | list):
            parent[path[-1]] = versioned
    return tree


def _at(tree: Any, path: Iterable[Any]) -> Any:
    for key in path:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif isinstance(tree, list | tuple) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree

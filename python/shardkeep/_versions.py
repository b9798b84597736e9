"""Saves and restores `state_dict()._metadata`, which holds the version of each module.

load_state_dict reads those versions to migrate old checkpoints, as BatchNorm does. They are saved
as notes in the index. The module adapters call `notes_of` and `saved_metadata`, and the extension
calls `attach` on the result of `read` and `gather`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from shardkeep._extension import core
from shardkeep._state.adapter import Note

_TOPIC = "module"
# The metadata of most modules. It is not saved, except for the root.
_FIRST = {"version": 1}


def is_versioned(value: object) -> bool:
    """Whether `value` is the state_dict of a module, with its `_metadata`."""
    return type(value) is OrderedDict and bool(value) and "_metadata" in vars(value)


def notes_of(metadata: Mapping[str, Any]) -> list[Note]:
    """The notes for a state_dict's `_metadata`, which is keyed by the modules' dotted names.

    The root always gets a note. That note tells a load that a module without one has version 1.
    """
    own = {"": _FIRST} | {n: entry for n, entry in metadata.items() if not n or entry != _FIRST}
    return [((name,) if name else (), _TOPIC, dict(entry)) for name, entry in own.items()]


def saved_metadata(saved: core.Saved, names: Iterable[str]) -> dict[str, Any] | None:
    """The saved `_metadata` of the modules called `names`. None if the format does not tell."""
    noted = {".".join(map(str, at)): entry for at, topic, entry in saved.notes() if topic == _TOPIC}
    if not noted and saved.versions == "unknown":
        return None
    rest = _FIRST if noted or saved.versions == "first" else {}
    return {name: dict(noted.get(name, rest)) for name in names}


def modules_in(keys: Iterable[Any]) -> list[str]:
    """The modules that state_dict keys lie in: "a.b.weight" lies in "", "a.b" and "a"."""
    names = {"": None}
    for key in keys:
        name = str(key)
        while (name := name.rpartition(".")[0]) not in names:
            names[name] = None
    return list(names)


def attach(tree: Any, notes: Iterable[Note]) -> Any:
    """Gives each module's state_dict within `tree` its saved `_metadata`, and returns the tree.

    Those dicts become OrderedDicts, as torch.load would return them.
    """
    noted = {path: entry for path, topic, entry in notes if topic == _TOPIC}
    # A note's path is that of a state_dict, followed by a module's name unless the note is the root
    # module's. Group the notes by state_dict.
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
    """The value at `path` in nested containers, or None."""
    for key in path:
        if isinstance(tree, dict):
            tree = tree.get(key)
        elif isinstance(tree, list | tuple) and isinstance(key, int) and key < len(tree):
            tree = tree[key]
        else:
            return None
    return tree

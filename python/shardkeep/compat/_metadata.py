"""Describes a checkpoint of any format as DCP's Metadata, without unpickling anything."""

import contextlib
import functools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

import shardkeep as sk
from shardkeep.compat._forwarding import stock

Keys = tuple[Any, ...]


def _values(path: Any, infos: list[sk.KeyInfo]) -> dict[str, Any]:
    """The saved values of `infos`, by key, except those that need a pickle or are damaged."""
    if not infos:
        return {}
    with contextlib.suppress(sk.ArgumentError, sk.UnsupportedError, sk.MismatchError):
        tree = sk.read(path, [info.key for info in infos])
        return {info.key: functools.reduce(operator.getitem, info.path, tree) for info in infos}
    half = len(infos) // 2
    return _values(path, infos[:half]) | _values(path, infos[half:]) if half else {}


def _dcp_paths(paths: list[Keys]) -> list[Keys]:
    """Turns a dict's integer keys into strings, since DCP has integers only for places in lists.

    Integers count as places if they are all of 0 to N, unless they number an optimizer's state.
    """
    children: dict[Keys, set[Any]] = defaultdict(set)
    for path in paths:
        for depth, step in enumerate(path):
            children[path[:depth]].add(step)
    lists = {
        parent
        for parent, steps in children.items()
        if parent
        and steps == set(range(len(steps)))
        and not (parent[-1] == "state" and "param_groups" in children[parent[:-1]])
    }
    return [
        tuple(step if path[:depth] in lists else str(step) for depth, step in enumerate(path))
        for path in paths
    ]


class Contents:
    """What the checkpoint at `path` holds, under the keys that DCP would have given it.

    Attributes:
        entries: The TensorStorageMetadata or BytesStorageMetadata of each key.
        paths: The place of each key in the saved tree.
        stored: For each key, the key under which Shardkeep loads it. The two differ for a part of
            a plain value such as `param_groups`, which Shardkeep stores whole and DCP takes apart.
    """

    def __init__(self, path: Any, in_blocks: bool) -> None:
        """Without `in_blocks`, each tensor is described as one chunk."""
        self.path = path
        self.entries: dict[str, Any] = {}
        self.paths: dict[str, Keys] = {}
        self.stored: dict[str, str] = {}
        infos = sk.inspect(path)
        with warnings.catch_warnings():
            # Only the values' structure counts, so it does not matter whose copy is read.
            warnings.simplefilter("ignore", sk.CheckpointWarning)
            values = _values(path, [info for info in infos if info.kind == "value"])
        for info, place in zip(infos, _dcp_paths([info.path for info in infos]), strict=True):
            for key, inner in flatten_state_dict({info.key: values.get(info.key)})[1].items():
                self.entries[key] = _entry(info, in_blocks)
                self.paths[key] = (*place, *inner[1:])
                self.stored[key] = info.key

    def alias(self, key: str, saved: str, path: Keys) -> None:
        """Lists what was saved as `saved` under `key` instead."""
        self.entries[key], self.stored[key] = self.entries.pop(saved), self.stored.pop(saved)
        del self.paths[saved]
        self.paths[key] = path

    def metadata(self, load_id: str | None) -> Any:
        return _label(Metadata(dict(self.entries), dict(self.paths)), self.path, load_id)


def _entry(info: sk.KeyInfo, in_blocks: bool) -> Any:
    if info.dtype is None or info.shape is None:
        return BytesStorageMetadata()
    blocks = info.blocks if in_blocks and info.blocks else [((0,) * len(info.shape), info.shape)]
    return TensorStorageMetadata(
        TensorProperties(dtype=getattr(torch, info.dtype)),
        torch.Size(info.shape),
        [ChunkStorageMetadata(torch.Size(offset), torch.Size(shape)) for offset, shape in blocks],
    )


def _label(metadata: Any, path: Any, load_id: str | None) -> Any:
    metadata.storage_data = {}
    checkpoint_id = path.url if isinstance(path, sk.Location) else path
    metadata.storage_meta = StorageMeta(checkpoint_id=checkpoint_id, load_id=load_id)
    metadata.version = stock("filesystem", "CURRENT_DCP_VERSION")
    return metadata


class LazyMetadata(Metadata):  # type: ignore[misc]
    """Metadata that opens the checkpoint only when its keys are asked for."""

    def __init__(self, path: Any, load_id: str | None) -> None:
        self._contents: Callable[[], Contents] = functools.partial(Contents, path, in_blocks=True)
        _label(self, path, load_id)

    @functools.cached_property
    def _opened(self) -> Contents:
        return self._contents()

    @property
    def state_dict_metadata(self) -> dict[str, Any]:
        return self._opened.entries

    @property
    def planner_data(self) -> dict[str, Keys]:
        return self._opened.paths

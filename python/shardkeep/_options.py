"""The keyword arguments that calls share. docs/python-api.md says what each means."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from typing_extensions import TypedDict

from shardkeep._reports import Mode
from shardkeep._stores import Location

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes] | Location
Format = Literal["native", "safetensors", "hf", "torch", "dcp"]
OnDiffering = Literal["error", "first"]
_Policy = Literal["error", "report"]


class RunOptions(TypedDict, total=False):
    allow_pickle: bool
    threads: int | None
    memory: int
    use_nccl: bool
    absent_timeout: float
    silent_timeout: float
    stalled_timeout: float
    on_progress: Callable[[int, int], object] | None


class CollectiveOptions(RunOptions, total=False):
    group: Any


class ReadOptions(RunOptions, total=False):
    on_differing: OnDiffering


class _ReplicaOptions(CollectiveOptions, total=False):
    replica_check: Literal["sampled", "whole"]
    fail_on_differing: bool


class GatherOptions(_ReplicaOptions, total=False):
    on_differing: OnDiffering


class SaveOptions(_ReplicaOptions, total=False):
    max_file_size: int


class BackgroundOptions(SaveOptions, total=False):
    deferred: bool
    snapshot_memory: int | None


class LoadRules(TypedDict, total=False):
    """What a load takes from a checkpoint, and what it forgives."""

    strict: bool
    on_missing: _Policy | None
    on_unexpected: _Policy | None
    on_mismatch: _Policy | None
    mode: Mode
    prefix: str | None
    rename: Mapping[str, str] | Iterable[tuple[str, str]] | None
    parts: Iterable[str] | None
    drop: Iterable[str] | None
    overrides: Mapping[str, Any] | None
    ignore_trailing_ones: bool
    resize: Iterable[str] | None
    padding: Literal["keep", "zeros"]
    on_differing: OnDiffering


class _Selection(TypedDict, total=False):
    prefix: str | None
    rename: Mapping[str, str] | Iterable[tuple[str, str]] | None
    parts: Iterable[str] | None
    drop: Iterable[str] | None
    dtype: torch.dtype | str | None
    max_file_size: int | None
    assets: Any


class ExportRules(_Selection, total=False):
    """What a Checkpointer exports, and in which format."""

    format: Format
    world_size: int | None
    on_differing: OnDiffering


class ExportOptions(_Selection, GatherOptions, total=False):
    pass


class ConvertOptions(_Selection, CollectiveOptions, total=False):
    world_size: int | None
    on_differing: OnDiffering


class ResumeOptions(LoadRules, total=False):
    device: Any
    allow_pickle: bool


class LoadOptions(LoadRules, CollectiveOptions, total=False):
    device: Any

"""Lays out a Hugging Face folder in the files that DCP's writer and its consolidation choose.

An export in the format "hf" picks its own files, whereas DCP's callers name a file for each tensor.
So each file is exported by itself into a hidden folder, and rank 0 then moves the files into place.
"""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import shardkeep as sk
from shardkeep.compat._arguments import rank_in
from shardkeep.compat._failures import together

INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_WEIGHTS = re.compile(r"(shard-\d+-)?model(-\d+-of-\d+)?\.safetensors")


def files_of(keys: Iterable[str], numbers: Mapping[str, int] | None) -> dict[str, list[str]]:
    """The keys that each file gets, by its name. `numbers` is DCP's `fqn_to_index_mapping`."""
    count = max(numbers.values(), default=1) if numbers is not None else 1
    files = defaultdict(list)
    for key in keys:
        if numbers is not None and key not in numbers:
            raise sk.ArgumentError(f"`fqn_to_index_mapping` lacks {key!r}")
        number = 1 if numbers is None else numbers[key]
        files[f"model-{number:05d}-of-{count:05d}.safetensors"].append(key)
    if not files:
        raise sk.ArgumentError("there is no tensor to write")
    return dict(sorted(files.items()))


def weights_in(path: Any) -> Any:
    """The path of a folder's safetensors. The folder's own path would mean a checkpoint in it."""
    if not isinstance(path, Path) or not any([*path.glob(".metadata"), *path.glob("*.shard")]):
        return path
    for pattern in _SINGLE, INDEX, "*.safetensors":
        if len(found := list(path.glob(pattern))) == 1:
            return found[0]
    raise sk.NotFoundError(f"{str(path)!r} holds a checkpoint, and no model in safetensors files")


def draft_of(folder: Path) -> Path:
    return folder / ".shardkeep-unfinished"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replaced(folder: Path, homes: Mapping[str, str]) -> list[Path]:
    """The older weights in `folder` that a reader could take for the new ones in `homes`."""
    replaced = []
    for old in folder.iterdir():
        if _WEIGHTS.fullmatch(old.name) and old.name not in homes.values():
            if all(info.key in homes for info in sk.inspect(old)):
                replaced.append(old)
            elif old.name == _SINGLE:
                raise sk.ExistsError(f"{str(old)!r} has other tensors, and would hide the new ones")
    return replaced


def publish(folder: Path, names: Iterable[str]) -> None:
    """Moves the drafted files `names` into `folder`, and writes their index. One rank calls this.

    The index goes first and comes back last, so no reader takes a mix of old and new files.
    """
    draft = draft_of(folder)
    tensors = [(info, name) for name in names for info in sk.inspect(draft / name)]
    homes = {info.key: name for info, name in tensors}
    size = sum(
        torch.Size(info.shape or ()).numel() * getattr(torch, str(info.dtype)).itemsize
        for info, _ in tensors
    )
    try:
        replaced = _replaced(folder, homes)
        index = {"metadata": {"total_size": size}, "weight_map": homes}
        (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n")
        _sync(draft / INDEX)
        (folder / INDEX).unlink(missing_ok=True)
        _sync(folder)
        for name in sorted(set(homes.values())):
            (draft / name).replace(folder / name)
        for old in replaced:
            old.unlink()
        _sync(folder)
        (draft / INDEX).replace(folder / INDEX)
        _sync(folder)
    except sk.Error:
        raise
    except OSError as error:
        raise sk.StorageError(str(error)) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def export(
    flat: dict[str, Any], folder: Path, numbers: Mapping[str, int] | None, group: Any
) -> sk.SaveReport:
    """Writes the ranks' tensors and shards `flat` into `folder`. Every rank must make the call."""
    # The ranks may have different keys, and must still agree on the files.
    everyone = sk.gather(dict.fromkeys(flat, True), group=group)
    with together(group):
        planned = None if everyone is None else {"files": list(files_of(everyone, numbers).items())}
    agreed: dict[str, Any] = {"files": None}
    sk.scatter(agreed, planned, group=group)
    reports = [
        sk.export(
            {key: flat[key] for key in keys if key in flat},
            draft_of(folder) / name,
            overwrite=True,
            group=group,
        )
        for name, keys in agreed["files"]
    ]
    with together(group):
        if rank_in(group) == 0:
            publish(folder, [name for name, _ in agreed["files"]])
    return _joined(reports, folder)


def _joined(reports: list[sk.SaveReport], folder: Path) -> sk.SaveReport:
    """One report for the exports of all the files."""
    timings = [report.timing for report in reports]
    phases: dict[str, float] = defaultdict(float)
    for timing in timings:
        for phase, seconds in timing.phases.items():
            phases[phase] += seconds
    return sk.SaveReport(
        path=str(folder),
        bytes_written=sum(report.bytes_written for report in reports),
        bytes_reused=0,
        local=False,
        differing=[key for report in reports for key in report.differing],
        warnings=[text for report in reports for text in report.warnings],
        timing=sk.Timing(
            phases=dict(phases),
            seconds=sum(timing.seconds for timing in timings),
            blocked_seconds=sum(timing.blocked_seconds for timing in timings),
            job_bytes=sum(timing.job_bytes for timing in timings),
            job_bytes_reused=0,
        ),
    )

"""DCP's calls that load."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem as _filesystem
from torch.distributed.checkpoint import state_dict_loader as _stock
from torch.distributed.checkpoint.format_utils import BroadcastingTorchSaveReader

import shardkeep as sk
from shardkeep._introspection import if_imported, is_instance
from shardkeep._models.plain_names import PlainNames
from shardkeep._options import Path, documents
from shardkeep.compat._arguments import (
    STORAGE_METHODS,
    DcpKeywords,
    check_file_system,
    group_of,
    location,
    rank_in,
)
from shardkeep.compat._failures import as_dcp_fails, before
from shardkeep.compat._forwarding import DCP, FSSPEC, forward, stock
from shardkeep.compat._metadata import LazyMetadata
from shardkeep.compat._overrides import check
from shardkeep.compat._planned_load import load_as_planned
from shardkeep.compat._planners import must_run
from shardkeep.compat._safetensors_folder import weights_in
from shardkeep.compat._tensors import StandIns
from shardkeep.compat.filesystem import FileSystemReader

__getattr__ = forward(__name__)

_HF_READER = stock("hf_storage", "HuggingFaceStorageReader")


def check_reader(reader: Any) -> Any:
    """Refuses a reader that cannot be honoured. Returns which of the known readers it is."""
    if reader is None:
        return None
    kinds = [
        BroadcastingTorchSaveReader,
        _HF_READER,
        if_imported("shardkeep.compat._fsspec_reader", "FsspecReader"),
        if_imported(f"{DCP}.{FSSPEC}", "FsspecReader"),
        FileSystemReader,
        _filesystem.FileSystemReader,
    ]
    kind = check("storage_reader", reader, kinds, STORAGE_METHODS)
    check_file_system("storage_reader", reader)
    return kind


def _dequantizes(reader: Any) -> bool:
    return is_instance(reader, f"{DCP}.quantized_hf_storage", "QuantizedHuggingFaceStorageReader")


def _unwrapping(state: Any, path: Any) -> dict[str, str]:
    """Renames what DCP has saved of a wrapped module, such as "model.module.bias" under DDP.

    Shardkeep loads a module from the names that it has without its wrappers.
    """
    namers = {}
    for key, value in state.items() if isinstance(state, Mapping) else ():
        if isinstance(value, torch.nn.Module):
            modules = list(value.named_modules(remove_duplicate=False))
            plain = PlainNames(modules)
            if any(plain(name) != name for name, _ in modules):
                namers[f"{key}."] = plain
    return {
        info.key: unwrapped
        for info in (sk.inspect(path) if namers else ())
        for start, plain in namers.items()
        if info.key.startswith(start)
        and (unwrapped := start + plain(info.key.removeprefix(start))) != info.key
    }


def _load(
    state: Any,
    *,
    checkpoint_id: Path | None,
    reader: Any,
    planner: Any,
    process_group: Any,
    no_dist: bool,
    allow_pickle: bool,
    coordinator_rank: int = 0,
) -> None:
    group = group_of(process_group, no_dist)
    with as_dcp_fails(), StandIns(state) as stand_ins:
        if _dequantizes(reader):
            # The arithmetic is torch's, and so is this whole load. It opens only safetensors.
            _stock.load(
                state,
                checkpoint_id=checkpoint_id,
                storage_reader=reader,
                planner=planner,
                process_group=process_group,
                no_dist=no_dist,
            )
            return
        # The path stays unknown only if this rank's arguments are about to fail the call.
        path: Any = checkpoint_id or "unknown"
        is_partial = getattr(planner, "allow_partial_load", False)
        options: dict[str, Any] = {
            "group": group,
            "allow_pickle": allow_pickle,
            "by_position": True,
            "on_missing": "report" if is_partial else "error",
            "on_unexpected": "report",
        }

        def read(given: Any) -> sk.LoadReport:
            return sk.load(given, path, **options)

        with before(read):
            kind = check_reader(reader)
            path = location("storage_reader", reader, checkpoint_id)
            if kind is not None and kind is _HF_READER:
                path = weights_in(path)
            if kind is BroadcastingTorchSaveReader:
                options["mode"] = "rank0"
            if not (is_planned := must_run(planner, loads=True)):
                if kind is not BroadcastingTorchSaveReader:
                    options["rename"] = _unwrapping(state, path) or None
                stand_ins.describe_shards(loads=True)
        load_id = getattr(reader, "load_id", None)
        if is_planned:
            is_coordinator = rank_in(group) == coordinator_rank
            load_as_planned(state, planner, path, read, group, load_id, is_coordinator)
            return
        missing = set(read(state).missing)
        stand_ins.keep_memory(lambda name, _: name not in missing)
        if planner is not None:
            planner.metadata = LazyMetadata(path, load_id)


@documents(DcpKeywords)
def load(
    state_dict: Any,
    storage_reader: Any = None,
    *,
    checkpoint_id: Path | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    allow_pickle: bool = False,
) -> None:
    """Loads a checkpoint of Shardkeep or of DCP, in place. Every rank must make the call.

    As with DCP, saved keys that `state_dict` lacks are ignored, and a tensor on the meta device is
    replaced by one that has memory.

    Args:
        state_dict: The dict to fill.
        storage_reader (default None): One of DCP's readers. A reader with methods of its own is
            refused.
        checkpoint_id (default None): The checkpoint's folder. None takes the reader's path.
        planner (default None): A DefaultLoadPlanner, or a subclass that renames or transforms the
            state. With its `allow_partial_load`, keys that were not saved are no error. A planner
            with its own `create_global_plan` is refused.

    Raises:
        shardkeep.UnsupportedError: An argument cannot be honoured.
        shardkeep.Error: Another subclass, as in `shardkeep.load`. Each of these errors is also a
            CheckpointException.
    """
    _load(
        state_dict,
        checkpoint_id=checkpoint_id,
        reader=storage_reader,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
        allow_pickle=allow_pickle,
    )


def load_state_dict(
    state_dict: Any,
    storage_reader: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
    *,
    allow_pickle: bool = False,
) -> None:
    """Does what `load` does, with the arguments of DCP's older call.

    Args:
        state_dict: The dict to fill.
        storage_reader: The reader, as in `load`.
        process_group (default None): The ranks that make the call, as in `load`.
        coordinator_rank (default 0): The rank whose planner is told that it is the coordinator.
        no_dist (default False): Act as this process alone.
        planner (default None): The planner, as in `load`.
        allow_pickle (default False): Unpickle values. Set this only for checkpoints that you trust.
    """
    _load(
        state_dict,
        checkpoint_id=None,
        reader=storage_reader,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
        allow_pickle=allow_pickle,
        coordinator_rank=coordinator_rank,
    )


_load_state_dict = load_state_dict


def _load_state_dict_from_keys(
    keys: Iterable[str] | str | None = None,
    *,
    checkpoint_id: Path | None = None,
    storage_reader: Any = None,
    process_group: Any = None,
    allow_pickle: bool = False,
) -> dict[Any, Any]:
    """Returns what is saved under `keys`, with whole tensors. Every rank must make the call."""
    state: dict[Any, Any] = {}
    wanted = {keys} if isinstance(keys, str) else keys if keys is None else set(keys)
    planner = stock("default_planner", "_EmptyStateDictLoadPlanner")(keys=wanted)
    if _dequantizes(storage_reader):
        with as_dcp_fails():
            return dict(
                _stock._load_state_dict_from_keys(
                    wanted,
                    checkpoint_id=checkpoint_id,
                    storage_reader=storage_reader,
                    process_group=process_group,
                )
            )
    load(
        state,
        storage_reader,
        checkpoint_id=checkpoint_id,
        planner=planner,
        process_group=process_group,
        allow_pickle=allow_pickle,
    )
    return state

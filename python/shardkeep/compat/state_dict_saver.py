"""DCP's calls that save."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path as LocalPath
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.staging import BlockingAsyncStager

import shardkeep as sk
from shardkeep._introspection import if_imported, type_name
from shardkeep._options import Path, documents
from shardkeep.compat import _safetensors_folder
from shardkeep.compat._arguments import (
    STORAGE_METHODS,
    DcpKeywords,
    check_file_system,
    group_of,
    location,
    rank_in,
)
from shardkeep.compat._failures import as_dcp_fails, before, together
from shardkeep.compat._forwarding import DCP, FSSPEC, forward, stock
from shardkeep.compat._overrides import check, refusal
from shardkeep.compat._planned_save import flat_state, nested
from shardkeep.compat._planners import must_run
from shardkeep.compat._tensors import StandIns
from shardkeep.compat._upload import Upload

__getattr__ = forward(__name__)

# Older releases of torch lack these two.
_HF_WRITER = stock("hf_storage", "HuggingFaceStorageWriter")
_DEFAULT_STAGER = stock("staging", "DefaultStager")
_STAGERS = (FileSystemWriter, BlockingAsyncStager, _DEFAULT_STAGER)


class _SaveKeywords:
    """The keywords that the saves have.

    Keys:
        checkpoint_id (default None): The checkpoint's folder. None takes the writer's path.
        storage_writer (default None): A FileSystemWriter or an FsspecWriter, of which the path and
            `overwrite` count, or a HuggingFaceStorageWriter, which writes safetensors files.
        planner (default None): A DefaultSavePlanner, or a subclass that renames or transforms the
            state. A planner with its own `create_global_plan` is refused.
        use_collectives (default True): False is refused, because the ranks commit together.
    """


def _check_writer(writer: Any) -> None:
    """Refuses a writer that cannot be honoured."""
    if writer is None:
        return
    kinds = [_HF_WRITER, if_imported(f"{DCP}.{FSSPEC}", "FsspecWriter"), FileSystemWriter]
    kind = check("storage_writer", writer, kinds, (*STORAGE_METHODS, "storage_meta"))
    check_file_system("storage_writer", writer)
    # The writers of older releases of torch have neither of these two settings.
    if hasattr(writer, "transforms") and writer.transforms.extensions:
        raise refusal("storage_writer", "it has `_extensions`, and data is not transformed")
    if kind is _HF_WRITER:
        return
    if hasattr(writer, "serialization_format") and writer.serialization_format.name != "TORCH_SAVE":
        raise refusal("storage_writer", "it has a `serialization_format`, and the format is fixed")


def _hf_folder(writer: Any, path: Any, checkpoint_id: Path | None) -> LocalPath:
    """The folder in which a HuggingFaceStorageWriter leaves the finished model."""
    folder = str(checkpoint_id or getattr(writer, "consolidated_output_path", None) or path)
    if "://" in folder:
        raise refusal("storage_writer", f"{folder!r} is no local folder. Use shardkeep.export")
    return LocalPath(folder)


def _only_tensors(flat: dict[str, Any]) -> dict[str, Any]:
    for key, value in flat.items():
        if not isinstance(value, torch.Tensor | sk.Sharded):
            reason = f"safetensors holds only tensors, and {key!r} is a {type_name(value)}"
            raise refusal("storage_writer", reason)
    return flat


def _save(
    call: Callable[..., Any],
    state: Any,
    *,
    checkpoint_id: Path | None,
    writer: Any,
    planner: Any,
    group: Any,
    allow_pickle: bool,
    use_collectives: bool = True,
    stager: Any = None,
    coordinator_rank: int = 0,
) -> Any:
    """Saves through `call`, which is `sk.save` or `sk.async_save`, or else exports safetensors."""
    to_hf = _HF_WRITER in type(writer).__mro__
    # The path stays unknown only if this rank's arguments are about to fail the call.
    path: Any = checkpoint_id or "unknown"

    def start(given: Any) -> Any:
        overwrite = bool(getattr(writer, "overwrite", True))
        options = {"allow_pickle": allow_pickle, "by_position": True, "_as_dcp": True}
        return call(given, path, overwrite=overwrite, group=group, **options)

    with as_dcp_fails(), StandIns(state) as stand_ins:
        with together(group) if to_hf else before(start):
            _check_writer(writer)
            path = location("storage_writer", writer, checkpoint_id)
            if not use_collectives:
                raise refusal("use_collectives=False", "the ranks commit a checkpoint together")
            if stager is not None and stager is not writer:
                check("async_stager", stager, _STAGERS, honoured=["close"])
            if must_run(planner, loads=False) or to_hf:
                planner = planner or DefaultSavePlanner()
                about = writer.storage_meta() if writer else StorageMeta(checkpoint_id=path)
                is_coordinator = rank_in(group) == coordinator_rank
                flat = flat_state(planner, state, about, is_coordinator, allow_pickle)
                state = _only_tensors(flat) if to_hf else nested(flat, planner)
            else:
                stand_ins.describe_shards(loads=False)
            if to_hf:
                path = _hf_folder(writer, path, checkpoint_id)
        if not to_hf:
            return start(state)
        # The attribute is private in torch 2.8.
        numbers = vars(writer).get(
            "fqn_to_index_mapping", vars(writer).get("_fqn_to_index_mapping")
        )
        return _safetensors_folder.export(state, path, numbers, group)


@documents(_SaveKeywords, DcpKeywords)
def save(
    state_dict: Any,
    storage_writer: Any = None,
    *,
    checkpoint_id: Path | None = None,
    planner: Any = None,
    process_group: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
) -> sk.SaveReport:
    """Saves a checkpoint in Shardkeep's format. Every rank must make the call.

    Like DCP, this overwrites a checkpoint at the path. Unlike DCP, it keeps the old checkpoint
    until the new one is whole.

    Args:
        state_dict: A dict of tensors, plain values and objects with a `state_dict`.

    Returns:
        A shardkeep.SaveReport.

    Raises:
        shardkeep.UnsupportedError: An argument cannot be honoured.
        shardkeep.Error: Another subclass, as in `shardkeep.save`. Each of these errors is also a
            CheckpointException.
    """
    report: sk.SaveReport = _save(
        sk.save,
        state_dict,
        checkpoint_id=checkpoint_id,
        writer=storage_writer,
        planner=planner,
        group=group_of(process_group, no_dist),
        allow_pickle=allow_pickle,
        use_collectives=use_collectives,
    )
    return report


def save_state_dict(
    state_dict: Any,
    storage_writer: Any,
    process_group: Any = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
    *,
    allow_pickle: bool = False,
) -> sk.SaveReport:
    """Does what `save` does, with the arguments of DCP's older call.

    Args:
        state_dict: What to save, as in `save`.
        storage_writer: The writer, as in `save`.
        process_group (default None): The ranks that make the call, as in `save`.
        coordinator_rank (default 0): The rank whose planner is told that it is the coordinator.
        no_dist (default False): Act as this process alone.
        planner (default None): The planner, as in `save`.
        allow_pickle (default False): Pickle values that Shardkeep cannot store otherwise.
    """
    report: sk.SaveReport = _save(
        sk.save,
        state_dict,
        checkpoint_id=None,
        writer=storage_writer,
        planner=planner,
        group=group_of(process_group, no_dist),
        allow_pickle=allow_pickle,
        coordinator_rank=coordinator_rank,
    )
    return report


_save_state_dict = save_state_dict


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


@documents(_SaveKeywords, DcpKeywords)
def async_save(
    state_dict: Any,
    *,
    checkpoint_id: Path | None = None,
    storage_writer: Any = None,
    planner: Any = None,
    process_group: Any = None,
    async_checkpointer_type: Any = None,
    async_stager: Any = None,
    no_dist: bool = False,
    use_collectives: bool = True,
    allow_pickle: bool = False,
) -> Any:
    """Starts a save in the background. Every rank must make the call.

    The state has been copied when the call returns. A checkpoint at the path is overwritten, as in
    `save`. With a HuggingFaceStorageWriter, the call returns only when the files are written.

    Args:
        state_dict: A dict of tensors, plain values and objects with a `state_dict`.
        async_checkpointer_type (default None): Has no effect. The save always runs on threads.
        async_stager (default None): A DefaultStager or a BlockingAsyncStager, which only decides
            the type of the result. A stager with methods of its own is refused.

    Returns:
        A Future of the shardkeep.SaveReport. For a DefaultStager with `use_async_staging`, DCP's
            AsyncSaveResponse, whose `upload_completion` is that Future.

    Raises:
        shardkeep.UnsupportedError: An argument cannot be honoured.
        shardkeep.Error: Another subclass, as in `shardkeep.async_save`. Each of these errors is
            also a CheckpointException.
    """
    started = _save(
        sk.async_save,
        state_dict,
        checkpoint_id=checkpoint_id,
        writer=storage_writer,
        planner=planner,
        group=group_of(process_group, no_dist),
        allow_pickle=allow_pickle,
        use_collectives=use_collectives,
        stager=async_stager,
    )
    upload = Upload(started) if isinstance(started, sk.SaveHandle) else _finished(started)
    if _DEFAULT_STAGER in type(async_stager).__mro__ and async_stager._config.use_async_staging:
        return stock("state_dict_saver", "AsyncSaveResponse")(_finished(None), upload)
    return upload

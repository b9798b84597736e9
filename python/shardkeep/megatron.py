"""Save and load strategies for Megatron-Core's `dist_checkpointing`.

from shardkeep.megatron import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy
"""

import glob
import io
import multiprocessing.connection
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.dict_utils import (
    dict_list_map_outplace,
    nested_values,
)
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, is_main_replica
from megatron.core.dist_checkpointing.strategies import torch as stock

import shardkeep as sk
from shardkeep._plugins import folders, loads
from shardkeep._plugins.switches import wants_stock_saves

__all__ = ["AsyncRequest", "TorchDistLoadShardedStrategy", "TorchDistSaveShardedStrategy"]

# Megatron reads what is common to all ranks by itself: from this file, or else with DCP.
_COMMON_FILE = "common.pt"
_COMMON_KEY = "common_state"


class AsyncRequest(NamedTuple):
    """A save that is under way. The queue of nvidia-resiliency-ext takes it as one of its own.

    Attributes:
        async_fn: Waits, in any process, until the save has ended.
        async_fn_args: The arguments of `async_fn`.
        finalize_fns: What every rank must call afterwards. The first raises the save's failure.
    """

    async_fn: Callable[..., Any]
    async_fn_args: tuple[Any, ...]
    finalize_fns: list[Callable[[], Any]]

    def add_finalize_fn(self, fn: Callable[[], Any]) -> None:
        """Adds a function to call once the checkpoint is on the disk."""
        self.finalize_fns.append(fn)

    def execute_sync(self) -> None:
        """Waits for the save and finalizes it. Every rank must make the call."""
        for finalize in self.finalize_fns:
            finalize()


def _request_for(handle: sk.SaveHandle) -> AsyncRequest:
    ended, announcer = multiprocessing.Pipe(duplex=False)

    def announce() -> None:
        while not handle.done():
            time.sleep(0.02)
        with announcer:
            announcer.send_bytes(b"")

    thread = threading.Thread(target=announce, name="shardkeep")
    thread.start()

    def finalize() -> None:
        thread.join()
        ended.close()
        handle.result()

    return AsyncRequest(multiprocessing.connection.wait, ([ended],), [finalize])


def _block_of(shard: Any, data: torch.Tensor) -> sk.Sharded:
    with_axes = data.detach()[(None,) * shard.prepend_axis_num]
    return sk.Sharded(with_axes, shard.global_shape, shard.global_offset)


def _plain(tensor: Any) -> Any:
    """The numbers in a quantized tensor of Transformer Engine, or else the tensor."""
    is_quantized = type(tensor) is not torch.Tensor and "dequantize" in vars(type(tensor))
    return tensor.dequantize() if is_quantized else tensor


class TorchDistSaveShardedStrategy(stock.TorchDistSaveShardedStrategy):  # type: ignore[misc]
    """Takes the arguments of Megatron's class of this name, and writes Shardkeep's format."""

    def save(self, sharded_state_dict: Any, checkpoint_dir: Any) -> None:
        """Saves, and returns when the checkpoint is on the disk."""
        if wants_stock_saves():
            super().save(sharded_state_dict, checkpoint_dir)
            self._remove_native(Path(checkpoint_dir))
        else:
            self._save_with(sk.save, sharded_state_dict, Path(checkpoint_dir))

    def async_save(self, sharded_state_dict: Any, checkpoint_dir: Any) -> Any:
        """Copies the state, and saves it in the background. Returns an AsyncRequest."""
        if wants_stock_saves():
            request = super().async_save(sharded_state_dict, checkpoint_dir)
            request.add_finalize_fn(lambda: self._remove_native(Path(checkpoint_dir)))
            return request
        return _request_for(
            self._save_with(sk.async_save, sharded_state_dict, Path(checkpoint_dir))
        )

    @staticmethod
    def _remove_native(folder: Path) -> None:
        if dist.get_rank() == 0 and folders.is_native(folder):
            (folder / _COMMON_FILE).unlink(missing_ok=True)
            folders.remove_native_files(folder)

    @staticmethod
    def _save_with(save: Callable[..., Any], sharded_state_dict: Any, folder: Path) -> Any:
        state: dict[str, Any] = {}
        blocks: dict[str, list[sk.Sharded]] = {}
        common = io.BytesIO()
        for shard in nested_values(sharded_state_dict):
            if not is_main_replica(shard.replica_id):
                continue
            if isinstance(shard, ShardedTensor):
                blocks.setdefault(shard.key, []).append(_block_of(shard, _plain(shard.data)))
            elif shard.key == _COMMON_KEY:
                torch.save(shard.data, common)
            else:
                state[shard.unique_key] = [shard.data]
        state |= {key: sk.Sharded.join(parts) for key, parts in blocks.items()}
        folder = folder.absolute()

        def write_common() -> None:
            folders.write_files(folder, {_COMMON_FILE: common.getvalue()})

        return save(state, folder, overwrite=True, allow_pickle=True, on_committed=write_common)


class TorchDistLoadShardedStrategy(stock.TorchDistLoadShardedStrategy):  # type: ignore[misc]
    """Takes the arguments of Megatron's class of this name, and loads its checkpoints too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # This makes Megatron dequantize the tensors that are to be filled.
        self.stream_ckpt_dequant = False

    def load(self, sharded_state_dict: Any, checkpoint_dir: Any) -> Any:
        """Returns the state with the saved data for each shard. Each rank loads by itself."""
        if not folders.is_native(checkpoint_dir):
            return super().load(sharded_state_dict, checkpoint_dir)
        state: dict[str, Any] = {}
        blocks: dict[str, list[sk.Sharded]] = {}
        resize = set()
        for shard in nested_values(sharded_state_dict):
            if isinstance(shard, ShardedObject):
                state[shard.unique_key] = None
                continue
            shard.init_data("cpu")
            blocks.setdefault(shard.key, []).append(_block_of(shard, shard.data))
            if shard.allow_shape_mismatch:
                resize.add(glob.escape(shard.key))
        state |= {key: sk.Sharded.join(parts) for key, parts in blocks.items()}
        if state:
            loads.load(
                state, checkpoint_dir, group=sk.ALONE, resize=sorted(resize), padding="zeros"
            )

        def loaded(shard: Any) -> Any:
            return state[shard.unique_key][0] if isinstance(shard, ShardedObject) else shard.data

        return dict_list_map_outplace(loaded, sharded_state_dict)

    def load_tensors_metadata(self, checkpoint_dir: Any, metadata: Any = None) -> Any:
        """Returns a ShardedTensor without data for each saved tensor."""
        if not folders.is_native(checkpoint_dir):
            return super().load_tensors_metadata(checkpoint_dir, metadata)
        shards = self.load_sharded_metadata(checkpoint_dir)
        return {key: shard for key, shard in shards.items() if isinstance(shard, ShardedTensor)}

    def load_sharded_metadata(self, checkpoint_dir: Any) -> Any:
        """Returns a ShardedTensor or a ShardedObject without data for each saved key."""
        if not folders.is_native(checkpoint_dir):
            return super().load_sharded_metadata(checkpoint_dir)
        shards = {}
        for info in sk.inspect(checkpoint_dir):
            if info.shape is not None and len(info.path) == 1:
                whole = torch.empty(
                    info.shape, dtype=getattr(torch, str(info.dtype)), device="meta"
                )
                shards[info.key] = ShardedTensor.from_rank_offsets(info.key, whole).without_data()
            else:
                shards[str(info.path[0])] = ShardedObject.empty_from_unique_key(info.path[0])
        return shards

"""DCP's call that loads an FSDP1 optimizer's state before the optimizer has any."""

import warnings
from typing import Any

from torch.distributed.checkpoint import optimizer as _stock

from shardkeep.compat._failures import as_dcp_fails, together
from shardkeep.compat._forwarding import forward
from shardkeep.compat.filesystem import FileSystemReader
from shardkeep.compat.state_dict_loader import check_reader

__getattr__ = forward(__name__)


def load_sharded_optimizer_state_dict(
    model_state_dict: Any, optimizer_key: str, storage_reader: Any, planner: Any = None
) -> Any:
    """Returns a saved optimizer's state as ShardedTensors. Every rank must make the call.

    torch's own function lays out the shards, and Shardkeep reads them.

    Args:
        model_state_dict: The sharded state_dict of the optimizer's model.
        optimizer_key: The top-level key under which the optimizer's state was saved.
        storage_reader: A FileSystemReader or an FsspecReader.
        planner (default None): Any load planner.

    Returns:
        A dict with `optimizer_key`, whose value is for `FSDP.optim_state_dict_to_load`.

    Raises:
        shardkeep.Error: A subclass that is also a CheckpointException, as in `load`.
    """
    with as_dcp_fails(), warnings.catch_warnings():
        with together(None):
            check_reader(storage_reader)
            reader = FileSystemReader("")
            reader.fs, reader.path = storage_reader.fs, storage_reader.path
            reader.read_metadata()
        warnings.filterwarnings("ignore", "`load_state_dict` is deprecated")
        return _stock.load_sharded_optimizer_state_dict(
            model_state_dict, optimizer_key, reader, planner
        )

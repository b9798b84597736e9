"""DCP's FileSystemReader, with Shardkeep behind the two methods that open a checkpoint."""

from typing import Any

from torch.distributed.checkpoint import filesystem as _stock
from torch.futures import Future

import shardkeep as sk
from shardkeep.compat._arguments import location
from shardkeep.compat._failures import as_dcp_fails
from shardkeep.compat._forwarding import forward
from shardkeep.compat._metadata import Contents
from shardkeep.compat._planned_load import PlanRead

__getattr__ = forward(__name__)


class FileSystemReader(_stock.FileSystemReader):  # type: ignore[misc]
    """A reader for a checkpoint of Shardkeep, of DCP or of another tool. It runs no pickle.

    Args:
        path: The checkpoint's folder.
        _extension_registry (default None): Has no effect. Of DCP's extensions, only zstd is read.
    """

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Returns DCP's Metadata for the checkpoint. This process makes the call alone.

        Raises:
            shardkeep.Error: A subclass, as in `shardkeep.inspect`.
        """
        with as_dcp_fails():
            self._contents = Contents(location("storage_reader", self), in_blocks=True)
            return self._contents.metadata(self.load_id)

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Reads the items of `plan` for `planner`, when torch's own code does the load."""
        path = location("storage_reader", self)
        contents = getattr(self, "_contents", None)
        if contents is None or contents.path != path:
            contents = Contents(path, in_blocks=True)
        read = PlanRead(plan, planner, contents)
        sk.load(read.state, path, on_unexpected="report", group=sk.ALONE)
        read.commit()
        done = Future()
        done.set_result(None)
        return done

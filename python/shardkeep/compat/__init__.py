"""A drop-in replacement for torch.distributed.checkpoint (DCP), with DCP's submodules.

    import shardkeep.compat as dcp
    from shardkeep.compat.state_dict import get_state_dict

The calls take DCP's arguments and write Shardkeep's format. An argument that only tunes DCP is
accepted and has no effect. An argument that would change the result in a way that Shardkeep cannot
follow raises UnsupportedError. A name that touches no checkpoint, such as `dcp.Metadata`, is
torch's own. docs/from-dcp.md lists what differs.
"""

# Without torch, this import raises the ImportError that says so.
from shardkeep import load as _needs_torch  # noqa: F401
from shardkeep.compat import _forwarding
from shardkeep.compat.filesystem import FileSystemReader as FileSystemReader
from shardkeep.compat.optimizer import (
    load_sharded_optimizer_state_dict as load_sharded_optimizer_state_dict,
)
from shardkeep.compat.state_dict_loader import load as load
from shardkeep.compat.state_dict_loader import load_state_dict as load_state_dict
from shardkeep.compat.state_dict_saver import async_save as async_save
from shardkeep.compat.state_dict_saver import save as save
from shardkeep.compat.state_dict_saver import save_state_dict as save_state_dict

__getattr__ = _forwarding.forward(__name__)
_forwarding.install_mirrors()

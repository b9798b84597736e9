"""Any import line of DCP works with the package's name changed, and leads to no call of DCP."""

import pkgutil

import pytest
import torch.distributed.checkpoint as stock
from both import OURS, QUIET, STOCK, module

import shardkeep.compat as dcp

PUBLIC = [info.name for info in pkgutil.iter_modules(stock.__path__) if info.name[0] != "_"]
PRIVATE = ["_fsspec_filesystem", "_nested_dict", "_traverse", "_consolidate_hf_safetensors"]
# What would write DCP's format or unpickle a checkpoint, wherever DCP has imported it.
OPENERS = {
    "FileSystemReader",
    "FsspecReader",
    "_load_state_dict",
    "_load_state_dict_from_keys",
    "_save_state_dict",
    "async_save",
    "dcp_to_torch_save",
    "load",
    "load_sharded_optimizer_state_dict",
    "load_state_dict",
    "save",
    "save_state_dict",
    "torch_save_to_dcp",
}


@QUIET
@pytest.mark.parametrize("name", [None, *PUBLIC, *PRIVATE])
def test_a_module_has_the_public_names_and_none_of_dcps_calls(name):
    theirs, ours = module(STOCK, name), module(OURS, name)
    starred, wanted = {}, {}
    exec(f"from {ours.__name__} import *", starred)
    exec(f"from {theirs.__name__} import *", wanted)
    assert starred.keys() == wanted.keys()
    for opener in OPENERS & vars(theirs).keys():
        assert getattr(ours, opener).__module__.startswith(OURS), opener


def test_names_that_touch_no_checkpoint_are_torchs_own():
    from shardkeep.compat.state_dict import get_state_dict
    from shardkeep.compat.utils import CheckpointException

    from shardkeep.compat.state_dict_saver import AsyncCheckpointerType

    assert get_state_dict is module(STOCK, "state_dict").get_state_dict
    assert AsyncCheckpointerType is stock.state_dict_saver.AsyncCheckpointerType
    assert CheckpointException is dcp.CheckpointException is stock.CheckpointException
    assert dcp.metadata.__name__ == "shardkeep.compat.metadata"
    assert dcp.state_dict_saver.save is dcp.save


def test_what_would_use_dcps_format_is_withheld():
    with pytest.raises(ImportError, match="_checkpointer is withheld"):
        module(OURS, "_checkpointer")
    with pytest.raises(AttributeError, match="_storage_setup is withheld"):
        _ = dcp.state_dict_loader._storage_setup
    with pytest.raises(ModuleNotFoundError):
        module(OURS, "no_such_module")
    assert not hasattr(dcp, "no_such_name")

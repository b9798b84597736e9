"""Converts between a checkpoint and a file of torch.save. As in DCP, one process holds it all.

As a program: python -m shardkeep.compat.format_utils {dcp_to_torch,torch_to_dcp} SOURCE TARGET
"""

import argparse
import sys
from typing import Any

import torch

import shardkeep as sk
from shardkeep._introspection import leaves
from shardkeep._options import Path
from shardkeep.compat._failures import as_dcp_fails
from shardkeep.compat._forwarding import forward
from shardkeep.compat.state_dict_saver import save

__getattr__ = forward("shardkeep.compat.format_utils")


def _read(path: Path, allow_pickle: bool) -> dict[Any, Any]:
    """All that `path` holds. `sk.convert` would not do, since it changes some values' types."""
    whole = sk.read(path, allow_pickle=allow_pickle)
    for name, leaf in leaves(whole):
        if isinstance(leaf, sk.Opaque):
            raise sk.UnsupportedError(
                f"{name!r} is a pickled {leaf.description}, which cannot be made without running "
                "code. shardkeep.convert can leave it out with `drop`"
            )
    return whole


def dcp_to_torch_save(
    dcp_checkpoint_dir: Path, torch_save_path: Path, *, allow_pickle: bool = False
) -> None:
    """Writes what a checkpoint holds as a file for torch.load. This process makes the call alone.

    Args:
        dcp_checkpoint_dir: A checkpoint of Shardkeep or of DCP.
        torch_save_path: The file to write or replace.
        allow_pickle (default False): Unpickle values. Set this only for a trusted checkpoint.

    Raises:
        shardkeep.Error: A subclass, as in `shardkeep.read`.
    """
    with as_dcp_fails():
        torch.save(_read(dcp_checkpoint_dir, allow_pickle), torch_save_path)


def torch_save_to_dcp(torch_save_path: Path, dcp_checkpoint_dir: Path) -> None:
    """Writes what a file of torch.save holds as `save` would. This process makes the call alone.

    Args:
        torch_save_path: The file. Its pickle is parsed, and never run.
        dcp_checkpoint_dir: The folder for the checkpoint, which has Shardkeep's format.

    Raises:
        shardkeep.Error: A subclass, as in `shardkeep.read` and `shardkeep.save`.
    """
    with as_dcp_fails():
        save(
            _read(torch_save_path, allow_pickle=False),
            checkpoint_id=dcp_checkpoint_dir,
            no_dist=True,
        )


def _main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=["dcp_to_torch", "torch_to_dcp"])
    parser.add_argument("src")
    parser.add_argument("dst")
    given = parser.parse_args()
    convert = dcp_to_torch_save if given.mode == "dcp_to_torch" else torch_save_to_dcp
    try:
        convert(given.src, given.dst)
    except sk.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()

"""Loads the optimizers that Accelerate saved as FSDP1's shards, for its plug-in and the Trainer's.

Accelerate asks DCP only for the state that the optimizer already has, so its own resume of a fresh
optimizer silently drops the moments.
"""

from pathlib import Path
from typing import Any

import shardkeep as sk
from shardkeep._plugins import folders, loads


def reload_optimizers(accelerator: Any, folder: folders.Name, models: Any, optimizers: Any) -> None:
    """Call this after the stock load, on every rank. It does nothing unless FSDP1 is in use."""
    if accelerator.distributed_type != "FSDP" or accelerator.state.fsdp_plugin.fsdp_version != 1:
        return
    for number, pair in enumerate(zip(models, optimizers, strict=False)):
        if (sharded := Path(folder, f"optimizer_{number}")).is_dir():
            loads.load({"optimizer": sk.OptimizerState(*pair)}, sharded)

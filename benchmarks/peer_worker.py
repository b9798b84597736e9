"""One rank of the peers that write a file for each rank. team.py lists the commands.

A setting is the peer's name and one of its options. No peer syncs by itself, so the worker does.
"""

import functools
import os
from contextlib import closing
from pathlib import Path
from typing import Any

import fastsafetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch_checkpointing import CheckpointManager
from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

from benchmarks.torch_worker import TorchWorker, serve


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


@functools.cache
def manager(option: str) -> Any:
    config = CheckpointManager.Config.with_sync_save()
    # The direct writes of torch-checkpointing are not aligned, and ext4 refuses them.
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    config.load.use_mmap = option == "mmap"
    return config.build()


class Worker(TorchWorker):
    def make(self, layout: str, *specs: str) -> None:
        super().make(layout, *specs)
        # The peers are spared the DTensors, and the checksums of torch.save.
        self.locals = {name: tensor.to_local() for name, tensor in self.state.items()}
        torch.serialization.set_crc32_options(False)

    def save(self, folder: str, setting: str) -> None:
        peer, _, option = setting.partition(", ")
        root, rank = Path(folder), dist.get_rank()
        if peer == "torch-checkpointing":
            manager(option).save(folder, {"state": self.locals})
            dist.barrier()
            files = sorted(root.iterdir())[rank :: dist.get_world_size()]
        elif peer == "fastsafetensors":
            root.mkdir(exist_ok=True)
            saver = fastsafetensors.ParallelSaver(num_shards=1, num_threads=int(option.split()[0]))
            files = list(map(Path, saver.save(self.locals, f"{folder}/{rank}-part")))
        else:
            root.mkdir(exist_ok=True)
            files = [root / str(rank)]
            write = torch.save if peer == "torch.save" else safetensors.torch.save_file
            write(self.locals, files[0])
        sync(*files, root, root.parent)

    def load(self, folder: str, setting: str) -> None:
        peer, _, option = setting.partition(", ")
        if peer == "torch-checkpointing":
            manager(option).load(folder, into={"state": self.locals})
            return
        if peer == "fastsafetensors":
            self.load_fast(Path(folder), option)
            return
        file = Path(folder) / str(dist.get_rank())
        if peer == "torch.save":
            saved = torch.load(file, mmap=option == "mmap", weights_only=False)
        else:
            saved = safetensors.torch.load_file(file)
        torch._foreach_copy_(list(self.locals.values()), [saved[name] for name in self.locals])

    def load_fast(self, folder: Path, option: str) -> None:
        """Loads with fastsafetensors. On a GPU, "direct" uses GPUDirect Storage if it is there."""
        os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(option == "direct"))
        files = list(map(str, folder.glob(f"{dist.get_rank()}-part*")))
        device = next(iter(self.locals.values())).device
        nogds = device.type == "cpu" or option != "direct"
        loader = fastsafetensors.SafeTensorsFileLoader(None, str(device), nogds=nogds)
        with closing(loader):
            loader.add_filenames({0: files})
            with closing(loader.copy_files_to_device(borrowed_tensors=True)) as loaded:
                saved = [loaded.get_tensor(name) for name in self.locals]
                torch._foreach_copy_(list(self.locals.values()), saved)
                if device.type == "cuda":
                    torch.cuda.synchronize()


if __name__ == "__main__":
    serve(Worker)

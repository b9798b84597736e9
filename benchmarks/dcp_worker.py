"""One rank of torch.distributed.checkpoint in a benchmark. team.py lists the commands."""

import time
from concurrent.futures import Future
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

from benchmarks.torch_worker import TorchWorker, serve


class Worker(TorchWorker):
    def __init__(self, device: str, ranks: int) -> None:
        super().__init__(device, ranks)
        self.full: dict[str, Any] = {}
        self.stagers: dict[str, DefaultStager] = {}
        self.saving: Future[Any] = Future()

    def state_dict(self) -> dict[str, Any]:
        if self.optimizer is None:
            return self.state
        model, optim = get_state_dict(self.module, self.optimizer)
        return {"model": model, "optim": optim}

    def save(self, folder: str, threads: str) -> None:
        # An object is durable once it is uploaded, and cannot be synced.
        on_disk = "://" not in folder
        writer = dcp.FileSystemWriter if on_disk else FsspecWriter
        dcp.save(
            self.state_dict(),
            storage_writer=writer(folder, thread_count=int(threads), sync_files=on_disk),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
        )

    def stall(self, command: str, folder: str = "", stager: str = "") -> str:
        start = time.perf_counter()
        if command == "finish":
            self.saving.result()
        else:
            started = dcp.async_save(
                self.state_dict(),
                storage_writer=dcp.FileSystemWriter(folder, sync_files=True),
                planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
                async_stager=self.stager(stager),
            )
            self.saving = started if isinstance(started, Future) else started.upload_completion
        return str(time.perf_counter() - start)

    def stager(self, name: str) -> DefaultStager | None:
        """Returns None for "default". Other stagers keep their buffers from save to save."""
        if name != "default" and name not in self.stagers:
            on_gpu = self.mesh.device_type == "cuda"
            options = StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=name == "shared",
                use_async_staging=False,
                use_non_blocking_copy=on_gpu,
            )
            self.stagers[name] = DefaultStager(options)
        return self.stagers.get(name)

    def load(self, folder: str, _mode: str) -> None:
        state = self.state_dict()
        reader = FsspecReader if "://" in folder else dcp.FileSystemReader
        dcp.load(state, storage_reader=reader(folder))
        if self.optimizer is not None:
            set_state_dict(
                self.module,
                self.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optim"],
            )

    def gather(self) -> None:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        self.full = get_model_state_dict(self.module, options=options)

    def scatter(self) -> None:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        # The call replaces the dictionary's values. It gets a copy, so freeing them is not timed.
        set_model_state_dict(self.module, dict(self.full), options=options)

    def drop(self) -> None:
        self.full = {}


if __name__ == "__main__":
    serve(Worker)

"""One rank of torch.distributed.checkpoint in a benchmark. team.py lists the commands."""

import socket
import sys
import time
import warnings
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, zeros


class Worker:
    def __init__(self, device: str, ranks: int) -> None:
        self.mesh = init_device_mesh(device, (ranks,))
        self.state: dict[str, DTensor] = {}
        # The state-dict calls need the same tensors in a module.
        self.module = torch.nn.Module()
        self.full: dict[str, Any] = {}
        self.stagers: dict[str, DefaultStager] = {}
        self.saving: Future[Any] = Future()

    def make(self, _layout: str, *specs: str) -> None:
        for spec in specs:
            name, *shape = spec.split(",")
            self.state[name] = zeros(*map(int, shape), device_mesh=self.mesh, placements=[Shard(0)])
            self.state[name].to_local().uniform_()
            parameter = torch.nn.Parameter(self.state[name])
            self.module.register_parameter(name.replace(".", "_"), parameter)

    def clear(self) -> None:
        for tensor in self.state.values():
            tensor.to_local().zero_()

    def digest(self) -> str:
        digest = xxhash.xxh3_64()
        for tensor in self.state.values():
            digest.update(tensor.to_local().cpu().numpy().data)
        return digest.hexdigest()

    def save(self, folder: str, threads: str) -> None:
        dcp.save(
            self.state,
            storage_writer=dcp.FileSystemWriter(folder, thread_count=int(threads), sync_files=True),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
        )

    def stall(self, command: str, folder: str = "", stager: str = "") -> str:
        start = time.perf_counter()
        if command == "finish":
            self.saving.result()
        else:
            started = dcp.async_save(
                self.state,
                storage_writer=dcp.FileSystemWriter(folder, sync_files=True),
                planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
                async_stager=self.stager(stager),
            )
            self.saving = started if isinstance(started, Future) else started.upload_completion
        return str(time.perf_counter() - start)

    def stager(self, name: str) -> DefaultStager | None:
        """All but the default keep their buffers from one save to the next."""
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
        dcp.load(self.state, storage_reader=dcp.FileSystemReader(folder))

    def gather(self) -> None:
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        self.full = get_model_state_dict(self.module, options=options)

    def scatter(self) -> None:
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        # It replaces the values of the dictionary, and freeing those is not to be timed.
        set_model_state_dict(self.module, dict(self.full), options=options)

    def drop(self) -> None:
        self.full = {}


def main(device: str, ranks: int, rank: int, address: str) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{address}.group", rank=rank, world_size=ranks)
    worker = Worker(device, ranks)
    with socket.socket(socket.AF_UNIX) as connection, torch.no_grad():
        connection.connect(address)
        for line in connection.makefile():
            command, *words = line.rstrip("\n").split("\t")
            answer = getattr(worker, command)(*words)
            if device == "cuda":
                torch.cuda.synchronize()
            connection.sendall(f"{answer or ''}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])

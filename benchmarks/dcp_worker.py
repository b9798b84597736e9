"""One rank of torch.distributed.checkpoint in a benchmark. team.py lists the commands."""

import socket
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, zeros


class Worker:
    def __init__(self, ranks: int) -> None:
        self.mesh = init_device_mesh("cpu", (ranks,))
        self.state: dict[str, DTensor] = {}

    def make(self, *specs: str) -> None:
        for spec in specs:
            name, *shape = spec.split(",")
            self.state[name] = zeros(*map(int, shape), device_mesh=self.mesh, placements=[Shard(0)])
            self.state[name].to_local().uniform_()

    def clear(self) -> None:
        for tensor in self.state.values():
            tensor.to_local().zero_()

    def digest(self) -> str:
        digest = xxhash.xxh3_64()
        for tensor in self.state.values():
            digest.update(tensor.to_local().numpy().data)
        return digest.hexdigest()

    def save(self, folder: str, threads: str) -> None:
        dcp.save(
            self.state,
            storage_writer=dcp.FileSystemWriter(folder, thread_count=int(threads), sync_files=True),
            planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
        )

    def load(self, folder: str) -> None:
        dcp.load(self.state, storage_reader=dcp.FileSystemReader(folder))


def main(address: str, rank: int, ranks: int) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo", f"file://{address}.group", rank=rank, world_size=ranks)
    worker = Worker(ranks)
    with socket.socket(socket.AF_UNIX) as connection, torch.no_grad():
        connection.connect(address)
        for line in connection.makefile():
            command, *words = line.rstrip("\n").split("\t")
            connection.sendall(f"{getattr(worker, command)(*words) or ''}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))

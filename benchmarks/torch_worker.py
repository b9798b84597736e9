"""The base class and command loop of the workers in Python. team.py lists the commands."""

import ctypes
import socket
import sys
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, zeros


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class TorchWorker:
    def __init__(self, device: str, ranks: int) -> None:
        self.mesh = init_device_mesh(device, (ranks,))
        self.state: dict[str, torch.Tensor] = {}
        self.copies: list[torch.Tensor] = []
        self.blocks: dict[str, torch.Tensor] = {}
        # The tensors of `state` as parameters. In the layout `live`, only the first third are
        # parameters, and the rest are their moments in `optimizer`.
        self.module = torch.nn.Module()
        self.optimizer: torch.optim.Optimizer | None = None

    def make(self, layout: str, *specs: str) -> None:
        if layout == "replicated":
            torch.manual_seed(0)
        for spec in specs:
            name, *sizes = spec.split(",")
            shape = tuple(map(int, sizes))
            if layout == "replicated":
                self.state[name] = torch.empty(shape, device=self.mesh.device_type)
            else:
                self.state[name] = zeros(*shape, device_mesh=self.mesh, placements=[Shard(0)])
            local(self.state[name]).uniform_()
        tensors = list(self.state.values())
        count = len(tensors) // 3 if layout == "live" else len(tensors)
        for name, tensor in list(self.state.items())[:count]:
            self.module.register_parameter(name.replace(".", "_"), torch.nn.Parameter(tensor))
        if layout == "live":
            self.optimizer = torch.optim.AdamW(self.module.parameters())
            for i, parameter in enumerate(self.module.parameters()):
                self.optimizer.state[parameter] = {
                    "step": torch.tensor(1.0),
                    "exp_avg": tensors[count + i],
                    "exp_avg_sq": tensors[2 * count + i],
                }

    def clear(self) -> None:
        for tensor in self.state.values():
            local(tensor).zero_()

    def copy(self) -> str:
        sources = [local(tensor) for tensor in self.state.values()]
        on_gpu = self.mesh.device_type == "cuda"
        self.copies = self.copies or [torch.zeros(one.shape, pin_memory=on_gpu) for one in sources]
        start = time.perf_counter()
        for source, kept in zip(sources, self.copies, strict=True):
            if on_gpu:
                kept.copy_(source, non_blocking=True)
            else:
                ctypes.memmove(kept.data_ptr(), source.data_ptr(), source.nbytes)
        if on_gpu:
            torch.cuda.synchronize()
        return str(time.perf_counter() - start)

    def bare_copy(self, where: str) -> str:
        """Copies as many bytes as the state has, from the GPU in one piece. Answers the seconds."""
        if not self.blocks:
            size = sum(local(tensor).nbytes for tensor in self.state.values())
            source = torch.randint(256, (size,), dtype=torch.uint8, device=self.mesh.device_type)
            self.blocks = {"source": source, "device": source.clone()}
            self.blocks["host"] = source.cpu().pin_memory()
        start = time.perf_counter()
        self.blocks[where].copy_(self.blocks["source"], non_blocking=True)
        torch.cuda.synchronize()
        return str(time.perf_counter() - start)

    def digest(self) -> str:
        digest = xxhash.xxh3_64()
        for tensor in self.state.values():
            digest.update(local(tensor).cpu().numpy().data)
        return digest.hexdigest()


def serve(make_worker: Callable[[str, int], TorchWorker]) -> None:
    device, ranks, rank, address = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
    warnings.simplefilter("ignore", FutureWarning)
    backend = "gloo"
    if device == "cuda":
        torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, f"file://{address}.group", rank=rank, world_size=ranks)
    worker = make_worker(device, ranks)
    with socket.socket(socket.AF_UNIX) as connection, torch.no_grad():
        connection.connect(address)
        for line in connection.makefile():
            command, *words = line.rstrip("\n").split("\t")
            answer = getattr(worker, command)(*words)
            if device == "cuda":
                torch.cuda.synchronize()
            connection.sendall(f"{answer or ''}\n".encode())
    dist.destroy_process_group()

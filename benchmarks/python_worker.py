"""One rank of Shardkeep's Python package in a benchmark. team.py lists the commands."""

import statistics
import time
from typing import Any

import torch

import shardkeep as sk
from benchmarks.torch_worker import TorchWorker, serve

# The keywords of a save, by setting. Any other setting uses the defaults.
OPTIONS: dict[str, dict[str, Any]] = {
    "deferred": {"deferred": True},
    "snapshot": {"device_memory": 1 << 40},
    "sampled": {"replica_check": "sampled"},
}


class Worker(TorchWorker):
    saving: sk.SaveHandle
    run: sk.Checkpointer
    step: int

    def parts(self) -> dict[str, Any]:
        if self.optimizer is None:
            return self.state
        return {"model": self.module, "optim": self.optimizer}

    def save(self, folder: str, setting: str) -> None:
        sk.save(self.parts(), folder, **OPTIONS.get(setting, {}))

    def load(self, folder: str, _mode: str) -> None:
        sk.load(self.parts(), folder)

    def open(self, folder: str) -> None:
        """Opens a run, and resumes from it if it has a checkpoint. `stall step` saves into it."""
        self.run = sk.Checkpointer(folder, keep_last=1)
        self.step = self.run.resume(self.parts()).step

    def close(self) -> None:
        self.run.close()

    def compute(self) -> None:
        """Keeps a core busy for a moment, as a step of training does."""
        torch.mm(factor := torch.ones(1024, 1024), factor)

    def stall(self, command: str, folder: str = "", setting: str = "") -> str:
        start = time.perf_counter()
        if command == "copied":
            return str(self.saving.result().timing.phases["stage"])
        if command == "finish":
            self.saving.result()
        elif command == "step":
            self.step += 1
            self.saving = self.run.save(self.parts(), self.step)
        else:
            self.saving = sk.async_save(self.parts(), folder, **OPTIONS.get(setting, {}))
            if self.mesh.device_type == "cuda":
                # The trainer's stream also waits for whatever the call has left the GPU to do.
                torch.cuda.current_stream().synchronize()
        return str(time.perf_counter() - start)

    def train(self) -> str:
        """Answers with the mean seconds of a step until the save is done, and of as many after."""
        factor = torch.randn(4096, 4096, device=self.mesh.device_type, dtype=torch.bfloat16)

        def step() -> float:
            start = time.perf_counter()
            for _ in range(32):
                product = torch.mm(factor, factor).relu_()
            product.sum().item()
            return time.perf_counter() - start

        during = [step()]
        while not self.saving.done():
            during.append(step())
        self.saving.result()
        return f"{statistics.mean(during)} {statistics.mean([step() for _ in during])}"


if __name__ == "__main__":
    serve(Worker)

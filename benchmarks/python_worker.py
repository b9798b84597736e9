"""One rank of Shardkeep's Python package in a benchmark. team.py lists the commands."""

import time
from typing import Any

import shardkeep as sk
from benchmarks.torch_worker import TorchWorker, serve

# The keywords of a save, by setting. Any other setting uses the defaults.
OPTIONS: dict[str, dict[str, Any]] = {
    "deferred": {"deferred": True},
    "sampled": {"replica_check": "sampled"},
}


class Worker(TorchWorker):
    saving: sk.SaveHandle

    def parts(self) -> dict[str, Any]:
        if self.optimizer is None:
            return self.state
        return {"model": self.module, "optim": self.optimizer}

    def save(self, folder: str, setting: str) -> None:
        sk.save(self.parts(), folder, **OPTIONS.get(setting, {}))

    def load(self, folder: str, _mode: str) -> None:
        sk.load(self.parts(), folder)

    def stall(self, command: str, folder: str = "", setting: str = "") -> str:
        start = time.perf_counter()
        if command == "finish":
            self.saving.result()
        else:
            self.saving = sk.async_save(self.parts(), folder, **OPTIONS.get(setting, {}))
        return str(time.perf_counter() - start)


if __name__ == "__main__":
    serve(Worker)

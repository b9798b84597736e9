"""Jobs whose ranks stay alive between tests, since starting one takes many seconds.

As a program, this is one such rank: it runs the functions that it is sent.
"""

import importlib
import inspect
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path

from helpers import ALLOW_ROOT, MPIRUN

HERE = Path(__file__).resolve().parent
TIMEOUT_S = 180
ENVIRONMENT = ALLOW_ROOT | {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parent / "programs"), *sys.path]),
}


def launcher(name, size):
    """The start of a command that runs a Python program on so many ranks."""
    if name == "mpirun":
        return [*MPIRUN, "-n", str(size), sys.executable]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]


class Job:
    def __init__(self, size, name="torchrun", backend="gloo"):
        self.size = size
        self._name = name
        self._backend = backend
        self._process = None
        self._ranks = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        address = os.path.join(self._folder.name, "socket")
        with Listener(address, backlog=self.size) as listener:
            listener._listener._socket.settimeout(TIMEOUT_S)
            self._process = subprocess.Popen(
                [*launcher(self._name, self.size), __file__, address, self._backend],
                env=os.environ | ENVIRONMENT,
                stdin=subprocess.DEVNULL,
            )
            connections = [listener.accept() for _ in range(self.size)]
        self._ranks = sorted(connections, key=lambda connection: connection.recv())

    def run(self, function, *args):
        """Calls a function of a module's top level on every rank. Returns the results by rank."""
        if self._process is None:
            self._start()
        for rank in self._ranks:
            rank.send((function.__module__, function.__name__, args))
        results = {}
        try:
            while len(results) < self.size:
                ready = wait([rank for rank in self._ranks if rank not in results], TIMEOUT_S)
                assert ready, "the ranks hang"
                failure, results[ready[0]] = ready[0].recv()
                assert failure is None, f"on rank {self._ranks.index(ready[0])}:\n{failure}"
        except BaseException:
            self._process.terminate()
            self.close()
            raise
        return [results[rank] for rank in self._ranks]

    def close(self):
        """Returns the job's exit status."""
        for rank in self._ranks:
            rank.close()
        process, self._process, self._ranks = self._process, None, []
        if process is None:
            return 0
        self._folder.cleanup()
        return process.wait(TIMEOUT_S)


def on_ranks(size):
    """Makes a test run on every rank of a torchrun job. Its arguments must be picklable."""

    def decorate(body):
        def test(jobs, **arguments):
            jobs(size).run(_run_body, body.__module__, body.__name__, arguments)

        names = ["jobs", *inspect.signature(body).parameters]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        return test

    return decorate


def _run_body(module, name, arguments):
    getattr(importlib.import_module(module), name).body(**arguments)


def take_a_gpu():
    """NCCL refuses ranks that share a GPU, unless it takes them for different hosts."""
    import torch

    rank, count = int(os.environ["RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > count:
        os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_NET": "Socket"}
    torch.cuda.set_device(rank % count)


def serve(address, backend):
    import torch.distributed as dist

    import shardkeep as sk

    if "OMPI_COMM_WORLD_RANK" in os.environ:
        rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        dist.init_process_group("gloo", f"file://{address}.group", rank=rank, world_size=size)
    else:
        if "nccl" in backend:
            take_a_gpu()
        dist.init_process_group(backend)
    warnings.simplefilter("ignore")
    with Client(address) as connection:
        connection.send(dist.get_rank())
        while True:
            try:
                module, name, args = connection.recv()
            except EOFError:
                break
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", sk.CheckpointWarning)
                    result = getattr(importlib.import_module(module), name)(*args)
                assert not caught, f"unexpected warning: {caught[0].message}"
                connection.send((None, result))
            except BaseException:
                connection.send((traceback.format_exc(), None))
    dist.destroy_process_group()


if __name__ == "__main__":
    serve(*sys.argv[1:])

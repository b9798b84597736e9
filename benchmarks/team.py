"""The ranks of one contender, as processes that wait for commands.

A command is a line of words separated by tabs, and every rank answers with a line.

    make LAYOUT NAME,DIM...  Allocate this rank's shards and fill them with random numbers
    clear                    Zero the shards
    digest                   Answer with a hash of the shards
    save FOLDER SETTING      Save the shards, durably
    load FOLDER MODE         Load into the shards
    gather, scatter, drop    Make the full state on rank 0, scatter it to the shards, and free it
    stall start FOLDER SETTING, stall finish     Begin and end a save in the background

Each `stall` answers with its own seconds. The ranks in Python know the layouts `rows`, `live`,
which is rows in a module and its optimizer, and `replicated`, which is the same plain tensors on
every rank. They spell `stall copy` as `copy`. The ranks in C++ also know these commands:

    bare prepare|gather|scatter                  Baseline of a gather or scatter: one MPI call
    write|read FOLDER direct|buffered THREADS    Baseline of a save or load: bare system calls
    fill FOLDER THREADS      Baseline of a warm load: read what `write` wrote into the shards
    change TEXT              Add 1 to the tensors that have TEXT in their names
    step FOLDER incremental|full background|blocking     Save the next step of a run
    limit BYTES              Read and write at most BYTES in a second, except on tmpfs; 0 lifts it
    tier open ROOT [NODES]   Open a Checkpointer, with a local tier in NODES/RANK
    tier save|resume|leave   Use it, and answer with the seconds; or destroy it
    stall copy               Copy the shards into memory that is kept for that
    stall train              Compute while the save runs, and answer with the mean time of a step
    stall idle FOLDER        Hold a save up, and answer with the share of a core that it uses
    mark, peak               Answer with the growth of peak resident memory since the mark
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TextIO

from benchmarks.workloads import Shapes

START_TIMEOUT_S = 300


@dataclass(frozen=True)
class Setup:
    ranks: int
    device: str


class Team:
    def __init__(self, ranks: list[TextIO]) -> None:
        self._ranks = ranks

    def ask(self, *words: object) -> list[str]:
        line = "\t".join(map(str, words)) + "\n"
        for rank in self._ranks:
            rank.write(line)
            rank.flush()
        answers = [rank.readline() for rank in self._ranks]
        if not all(answers):
            raise RuntimeError(f"a rank failed during `{words[0]}`")
        return [answer.strip() for answer in answers]

    def time(self, *words: object) -> float:
        """Sends a command, and returns the seconds until the last rank has answered."""
        start = time.perf_counter()
        self.ask(*words)
        return time.perf_counter() - start


@contextmanager
def _team(
    commands: Callable[[str], list[list[str]]], ranks: int, shapes: Shapes, layout: str
) -> Iterator[Team]:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(address)
        server.listen(ranks)
        server.settimeout(START_TIMEOUT_S)
        for command in commands(address):
            stack.enter_context(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr
                )
            )
        connections = [stack.enter_context(server.accept()[0]) for _ in range(ranks)]
        team = Team([stack.enter_context(connection.makefile("rw")) for connection in connections])
        team.ask(
            "make", layout, *(",".join(map(str, [name, *shape])) for name, shape in shapes.items())
        )
        yield team


def shardkeep_team(
    setup: Setup, shapes: Shapes, layout: str = "rows"
) -> AbstractContextManager[Team]:
    mpirun = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,sm"]
    worker = [*mpirun, "-n", str(setup.ranks), "shardkeep_bench_worker", setup.device]
    return _team(lambda address: [[*worker, address]], setup.ranks, shapes, layout)


def _torch_team(
    module: str, setup: Setup, shapes: Shapes, layout: str
) -> AbstractContextManager[Team]:
    worker = [sys.executable, "-m", f"benchmarks.{module}", setup.device, str(setup.ranks)]
    return _team(
        lambda address: [[*worker, str(rank), address] for rank in range(setup.ranks)],
        setup.ranks,
        shapes,
        layout,
    )


def dcp_team(setup: Setup, shapes: Shapes, layout: str = "rows") -> AbstractContextManager[Team]:
    return _torch_team("dcp_worker", setup, shapes, layout)


def peer_team(setup: Setup, shapes: Shapes) -> AbstractContextManager[Team]:
    return _torch_team("peer_worker", setup, shapes, "rows")


def python_team(setup: Setup, shapes: Shapes, layout: str) -> AbstractContextManager[Team]:
    return _torch_team("python_worker", setup, shapes, layout)

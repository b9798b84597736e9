"""Jobs with data-loader workers, to be pre-empted.

As a program, this is one rank of such a job, with an ordinary training loop. Its arguments are the
run folder and its loaders, each as METHOD-before|after-persistent|epoch: how the workers start,
whether they first do so before the Checkpointer is made, and how long they live.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist
from helpers import children_of
from ranks import ENVIRONMENT, launcher

import shardkeep as sk

EPOCH = 12
# The loop goes on for some steps after a signal, and so needs more than the prefetched batches.
CHECK_STEPS = 8
TIMEOUT_S = 180
SIGNALS = {"torchrun": signal.SIGTERM, "mpirun": signal.SIGUSR1, "alone": signal.SIGTERM}


def descendants_of(pid):
    try:
        children = children_of(pid)
    except (FileNotFoundError, ProcessLookupError):
        return []
    return children + [below for child in children for below in descendants_of(child)]


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/status") as status:
            return "State:\tZ" not in status.read()
    except (FileNotFoundError, ProcessLookupError):
        return False


def await_end(pids, seconds=30):
    deadline = time.monotonic() + seconds
    while any(map(is_alive, pids)):
        assert time.monotonic() < deadline, "a process outlives its job"
        time.sleep(0.01)


class Training:
    """A job under a launcher, or `alone`. Leaving the `with` block ends what is left of it."""

    def __init__(self, kind, ranks, root, loaders):
        self._kind, self._root = kind, root
        self.printed = ""
        start = [sys.executable] if kind == "alone" else launcher(kind, ranks)
        self.process = subprocess.Popen(
            [*start, __file__, root, *loaders],
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._known = set()
        self._timer = threading.Timer(TIMEOUT_S, self._kill)
        self._timer.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._timer.cancel()
        self._kill()
        self.process.stdout.close()
        self.process.wait()

    def _kill(self):
        for pid in filter(is_alive, {*self._known, *self.processes()}):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def processes(self):
        if self.process.poll() is not None:
            return []
        pids = [self.process.pid, *descendants_of(self.process.pid)]
        self._known.update(pids)
        return pids

    def await_line(self, word):
        """Returns the number in rank 0's next line that starts with the word."""
        while True:
            self.printed += (line := self.process.stdout.readline())
            assert line, self.printed
            if found := re.fullmatch(rf"{word} (\d+)\n", line):
                return int(found[1])

    def finish(self):
        """Checks that the job ends by itself, and leaves no process."""
        self.printed += self.process.stdout.read()
        self.process.wait()
        assert self._timer.is_alive(), f"the job hangs\n{self.printed}"
        await_end(self._known)
        self._known.clear()

    def preempt(self, each_process=False):
        """Checks that the step that the job reports at the signal is committed, and returns it."""
        pids = self.processes()
        for pid in pids if each_process else pids[:1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, SIGNALS[self._kind])
        step = self.await_line("signal")
        self.finish()
        assert "DataLoader worker" not in self.printed, self.printed
        assert sk.list_checkpoints(self._root)[-1].step == step, self.printed
        assert sk.read(self._root)["seen"].item() == step
        return step


class Ones(torch.utils.data.Dataset):
    def __len__(self):
        return EPOCH

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(())


def batches_of(description):
    method, when, life = description.split("-")
    loader = torch.utils.data.DataLoader(
        Ones(),
        # Any other method imports torch again in each worker.
        num_workers=2 if method == "fork" else 1,
        multiprocessing_context=method,
        persistent_workers=life == "persistent",
    )
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    if when == "before":
        next(batches)
    return batches


def train(root, *descriptions):
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = os.environ.get("RANK", os.environ.get("OMPI_COMM_WORLD_RANK"))
    caught = SIGNALS["alone"] if rank is None else sk.preemption_signal()

    def say(word, number):
        if rank in (None, "0"):
            print(f"{word} {number}\n", end="", flush=True)

    loaders = [batches_of(description) for description in descriptions]
    state = {"seen": torch.zeros(1)}
    options = {"every_steps": 5, "keep_last": 2, "check_steps": CHECK_STEPS, "quiet": True}
    with sk.Checkpointer(root, signals=[caught], **options) as run:
        first = run.resume(state).step
        assert state["seen"].item() == first
        say("resumed", first)
        for step, batches in enumerate(zip(*loaders, strict=True), first + 1):
            state["seen"] += batches[0]
            if due := run.is_due(step):
                run.save(state, step)
            if due == "signal":
                say("signal", step)
                break
            say("step", step)
    if dist.is_initialized():
        dist.destroy_process_group()
    return loaders


if __name__ == "__main__":
    # The workers are still there when the interpreter exits.
    kept = train(*sys.argv[1:])

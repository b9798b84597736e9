"""Ranks that each see a different mount under one path, as on different machines."""

import contextlib
import multiprocessing
import os
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist
from helpers import run

import shardkeep as sk

TIMEOUT_S = 120
# Large enough for direct I/O on each of two ranks.
SIZE = 1 << 18
# A Hugging Face folder of which each of two ranks writes one file.
HF = {"format": "hf", "prefix": "", "max_file_size": 4 * SIZE, "assets": {"config.json": b"{}"}}

# A rank that is forked with torch already imported starts at once.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch.distributed.tensor", "shardkeep"])


class Job:
    """A job of one process for each mount. Rank `i` sees `mounts[i]` at the path `shared`."""

    def __init__(self, shared, mounts):
        self._folder = tempfile.TemporaryDirectory()
        self._ranks, self._connections = [], []
        for rank, mount in enumerate(mounts):
            ours, theirs = _processes.Pipe()
            place = (f"file://{self._folder.name}/group", rank, len(mounts))
            process = _processes.Process(target=_serve, args=(theirs, mount, shared, *place))
            process.start()
            theirs.close()
            self._ranks.append(process)
            self._connections.append(ours)

    def start(self, function, *args, **options):
        for connection in self._connections:
            connection.send((function, args, options))

    def is_busy(self):
        return not any(connection.poll() for connection in self._connections)

    def results(self):
        answers = []
        for connection in self._connections:
            assert connection.poll(TIMEOUT_S), "the ranks hang"
            answers.append(connection.recv())
        failures = [f"on rank {i}:\n{text}" for i, (text, _) in enumerate(answers) if text]
        assert not failures, "\n".join(failures)
        return [result for _, result in answers]

    def run(self, function, *args, **options):
        """Calls a function of a module's top level on every rank. Returns the results by rank."""
        self.start(function, *args, **options)
        return self.results()

    def kill(self, order=None):
        """Sends SIGKILL to the ranks in `order`, by default all, and waits for their end."""
        ranks = self._ranks if order is None else [self._ranks[i] for i in order]
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join(TIMEOUT_S)
            assert rank.exitcode is not None, "a rank outlives SIGKILL"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        for connection in self._connections:
            connection.close()
        self._folder.cleanup()


def _serve(connection, mount, shared, group, rank, size):
    os.unshare(os.CLONE_NEWNS)
    run("mount", "--make-rprivate", "/")
    run("mount", "--bind", mount, shared)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", SHARDKEEP_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", group, rank=rank, world_size=size)
    with contextlib.suppress(EOFError):
        while True:
            function, args, options = connection.recv()
            try:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("ignore")
                    warnings.simplefilter("always", sk.CheckpointWarning)
                    result = function(*args, **options)
                assert not caught, f"unexpected warning: {caught[0].message}"
                connection.send((None, result))
            except BaseException:
                connection.send((traceback.format_exc(), None))


def whole(step):
    """The tensors of a step. They differ from those of any other in every element."""
    counting = torch.arange(SIZE, dtype=torch.float32)
    return {"a": counting + step, "b": -counting - step}


def state_at(step):
    """Returns this rank's part of the tensors of a step."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return {
        key: sk.Sharded(tensor.chunk(size)[rank].clone(), (SIZE,), (rank * SIZE // size,))
        for key, tensor in whole(step).items()
    }


def step_of(state):
    """Returns the step whose tensors `state` holds, after checking every bit."""
    step = int(state["a"].local[0] - state_at(0)["a"].local[0])
    for key, wanted in state_at(step).items():
        assert torch.equal(state[key].local.view(torch.int32), wanted.local.view(torch.int32)), key
    return step


def save(path, step, **options):
    sk.save(state_at(step), path, **options)


def export(path, step, **options):
    sk.export(state_at(step), path, **options)


def load(path):
    """Loads `path`, and returns the step whose tensors it held."""
    sk.load(state := state_at(-1), path)
    return step_of(state)


def train(root, steps, **options):
    """Resumes, and saves `steps` more steps. Returns the step that it resumed from."""
    with sk.Checkpointer(root, quiet=True, **options) as checkpointer:
        first = checkpointer.resume(state := state_at(0)).step
        assert step_of(state) == first
        for step in range(first + 1, first + 1 + steps):
            checkpointer.save(state_at(step), step)
    return first


def resume(root):
    return train(root, 0)


def error_of(function, *args, **options):
    """Calls a function that must raise an `sk.Error`, and returns the class and the message."""
    try:
        result = function(*args, **options)
    except sk.Error as error:
        return type(error), str(error)
    raise AssertionError(f"{function.__name__} did not fail, and gave {result}")

"""The life of a run that moves to a plug-in and back, which every framework must get through.

A framework's tests supply `train(root, stock, until, **options)`. That function goes on from what
the framework finds in `root`, saves at every second step, keeps as few checkpoints as it can, and
returns the loss of each step that it took.
"""

import contextlib
import os
import shutil
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardkeep as sk

STEPS = 14
BATCH = 6
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def seed_for(root):
    """A job that should resume starts from other weights than the first job did."""
    return int(os.path.exists(root))


def samples():
    return torch.arange(STEPS * BATCH * 5.0).sin().view(-1, 5)


def share_of(step):
    """This rank's samples for a step, which counts from 1."""
    return samples()[(step - 1) * BATCH :][:BATCH].chunk(world_size())[rank()].to(DEVICE)


def loss_of(output):
    return (output - 1).square().mean()


def mean_over_ranks(loss):
    total = loss.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item() / world_size()


def decaying(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def adamw(model):
    """Two groups, in another order than the model's, so that a mix-up of parameters shows."""
    parameters = list(model.parameters())[::-1]
    groups = [{"params": parameters[::2], "weight_decay": 0.1}, {"params": parameters[1::2]}]
    return torch.optim.AdamW(groups, lr=0.03)


@contextlib.contextmanager
def during_save(number, action):
    """Calls `action` once, on that background save's thread, between its writes and its commit."""
    start, saves = sk.async_save, []

    def spy(*args, **options):
        saves.append(threading.Lock())
        if len(saves) == number:
            once = saves[-1]

            def on_progress(done, total):
                if done == total and once.acquire(blocking=False):
                    action()

            options["on_progress"] = on_progress
        return start(*args, **options)

    with mock.patch("shardkeep.async_save", spy):
        yield


def call(train, root, stock, until, options):
    seed = [seed_for(root)]
    dist.broadcast_object_list(seed)
    torch.manual_seed(seed[0])
    warnings.filterwarnings("ignore", "the per-rank value 'generators' was saved by 2 ranks")
    losses = train(root, stock, until, **options)
    dist.barrier()
    return losses


def killed_in_second_save(train, root, *arguments):
    def die():
        time.sleep(0.5)  # The framework goes on meanwhile, and may rotate its checkpoints.
        root.with_name("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    with during_save(2, die):
        call(train, root, *arguments)


def with_stock_saves(*arguments):
    with mock.patch.dict(os.environ, SHARDKEEP_STOCK_SAVES="1"):
        return call(*arguments)


def assert_moves_and_survives(jobs, folder, train, stock_keeps_moments=True, **options):
    def run(ranks, how, stock, until, name="run"):
        return jobs(ranks).run(how, train, folder / name, stock, until, options)[0]

    wanted = run(2, call, True, STEPS, "uninterrupted")
    assert list(wanted) == list(range(1, STEPS + 1))

    def assert_takes(first, last, losses):
        assert losses == pytest.approx({n: wanted[n] for n in range(first, last + 1)}, rel=1e-4)

    assert_takes(1, 4, run(2, call, True, 4))
    with pytest.raises((EOFError, AssertionError, ConnectionError)) as ending:
        run(2, killed_in_second_save, False, STEPS)
    assert (folder / "killed").exists(), ending.value
    assert list(folder.glob("run/**/index.pb"))
    assert_takes(7, 10, run(3, call, False, 10))
    assert_takes(11, 12, run(3, with_stock_saves, False, 12))
    last = STEPS if stock_keeps_moments else 13
    assert_takes(13, last, run(2, call, True, last))


def with_tier(train, root, until, options, nodes, dies):
    """Trains with a local tier on `nodes`. A job that `dies` does so once `until` is saved."""
    save = sk.Checkpointer.save

    def save_and_die(run, state, step, **details):
        (handle := save(run, state, step, **details)).result()
        if dies and step == until:
            # The framework's own save may still be under way.
            while not any(root.glob("**/_shardkeep-local/after-[1-9]*")):
                time.sleep(0.01)
            time.sleep(0.1)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        return handle

    with (
        mock.patch.dict(os.environ, SHARDKEEP_LOCAL=str(root.with_name(f"node-{nodes[rank()]}"))),
        mock.patch.object(sk.Checkpointer, "save", save_and_die),
    ):
        return call(train, root, False, STEPS if dies else until, options)


def assert_outlives_a_node(jobs, folder, train, **options):
    """The framework saves at step 4, the job dies after step 7, and a node is lost."""
    wanted = jobs(2).run(call, train, folder / "uninterrupted", True, STEPS, options)[0]
    with pytest.raises((EOFError, AssertionError, ConnectionError)) as ending:
        jobs(2).run(with_tier, train, folder / "run", 7, options, [0, 1], True)
    assert list(folder.glob("node-0/*/step-000000007-*/index.pb")), ending.value
    shutil.rmtree(folder / "node-0")
    losses = jobs(3).run(with_tier, train, folder / "run", STEPS, options, [2, 0, 1], False)[0]
    assert losses == pytest.approx({n: wanted[n] for n in range(8, STEPS + 1)}, rel=1e-4)
    assert not [*folder.glob("node-*/*"), *folder.glob("run/**/_shardkeep-local")]

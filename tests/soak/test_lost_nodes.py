"""Jobs with a local tier are killed at random moments, and nodes are wiped.

As a program, this plays the trials, in a network namespace with no way out. It needs `unshare`,
`nsenter` and `ip`.
"""

import collections
import multiprocessing
import random
import shutil
import sys
import time
import uuid
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import run
from namespaces import cluster, enter
from ranks import ENVIRONMENT

import shardkeep as sk

STEPS, RANKS, NODES, WIDTH, BATCH = 24, 4, 4, 60, 60
# Enough for every rank to take a part of its snapshot in a mapped file.
BALLAST = 60 * 80_000
PROCESSES = multiprocessing.get_context("fork")


@pytest.mark.parametrize(("trials", "beyond_mirrors"), [(200, False), (40, True)])
def test_a_run_outlives_lost_nodes(tmp_path, trials, beyond_mirrors):
    program = [sys.executable, __file__, tmp_path, trials, int(beyond_mirrors)]
    path = f"PYTHONPATH={ENVIRONMENT['PYTHONPATH']}"
    played = run("unshare", "--map-root-user", "--net", "env", path, *program, timeout=3600)
    print(played.stdout)
    assert (
        "'from the run folder'" in played.stdout if beyond_mirrors else "'wiped 2'" in played.stdout
    )


def test_a_full_tmpfs_falls_back_to_the_run_folder(tmp_path):
    program = """
import sys, torch, shardkeep as sk
with sk.Checkpointer(sys.argv[1] + "/run", local=sys.argv[1] + "/local", durable_every=99) as run:
    for step, size in enumerate([1, 9, 1, 1]):
        print(run.save({"w": torch.full((size << 20,), step)}, step + 1).result().local)
"""
    (tmp_path / "local").mkdir()
    mount = f'mount -t tmpfs -o size=20m none {tmp_path}/local && exec "$@"'
    start = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-", sys.executable]
    ended = run(*start, "-c", program, tmp_path)
    assert ended.stdout.split() == ["True", "False", "True", "True"]
    assert "No space left on device" in ended.stderr
    assert [info.step for info in sk.list_checkpoints(tmp_path / "run")] == [2, 4]


def rows_of(whole, rank, size):
    own = whole.chunk(size)[rank].clone()
    return sk.Sharded(own, whole.shape, (rank * len(own), *[0] * (whole.ndim - 1)))


def gathered(shard):
    parts = [torch.empty_like(shard.local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, shard.local)
    return torch.cat(parts)


def train_step(state, step, rank, size):
    """Gradient descent with momentum on one layer, with the weights sharded as under FSDP."""
    weights = gathered(state["weights"]).requires_grad_()
    samples = torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(step))
    own = samples.chunk(size)[rank]
    loss = ((own @ weights).tanh() - own.roll(1, 1).sin()).square().sum() / BATCH
    loss.backward()
    dist.all_reduce(weights.grad)
    dist.all_reduce(loss := loss.detach())
    state["momentum"].local.mul_(0.9).add_(weights.grad.chunk(size)[rank])
    state["weights"].local.sub_(state["momentum"].local, alpha=0.02)
    state["ballast"].local.add_(1)
    return loss.item()


def rank_main(pid, rank, size, folder, group, mirrors, mirrored, results):
    enter(pid)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{folder}/{group}", rank=rank, world_size=size)
    wholes = {"weights": torch.eye(WIDTH), "momentum": torch.zeros(WIDTH, WIDTH)}
    state = {key: rows_of(whole, rank, size) for key, whole in wholes.items()}
    state["ballast"] = sk.Sharded(
        torch.zeros(BALLAST // size), (BALLAST,), (rank * BALLAST // size,)
    )

    class Note(sk.Callbacks):
        def on_committed(self, label, report):
            assert report.local
            mirrored[rank] = label.step

    options = {"local": folder / "local", "durable_every": 7, "mirrors": mirrors, "keep_last": 2}
    with sk.Checkpointer(folder / "run", quiet=True, callbacks=Note(), **options) as checkpointer:
        resumed = checkpointer.resume(state)
        assert (state["ballast"].local == resumed.step).all()
        losses = {}
        for step in range(resumed.step + 1, STEPS + 1):
            losses[step] = train_step(state, step, rank, size)
            checkpointer.save(state, step)
    bits = gathered(state["weights"]).numpy().tobytes()
    if rank == 0:
        results.send((resumed.step, resumed.local, resumed.lost_step, losses, bits))


def quietly(*arguments):
    """The ranks that outlive another end with its errors."""
    sys.stderr = Path("/dev/null").open("w")  # noqa: SIM115
    rank_main(*arguments)


class Job:
    def __init__(self, nodes, folder, mirrors, main=rank_main):
        self.mirrored = PROCESSES.RawArray("i", len(nodes))
        self._results, sender = PROCESSES.Pipe(duplex=False)
        rest = len(nodes), folder, f"group-{uuid.uuid4()}", mirrors, self.mirrored, sender
        self._ranks = [
            PROCESSES.Process(target=main, args=(node.pid, rank, *rest), daemon=True)
            for rank, node in enumerate(nodes)
        ]
        for rank in self._ranks:
            rank.start()
        sender.close()

    def finish(self):
        assert self._results.poll(120), "the job hangs"
        result = self._results.recv()
        for rank in self._ranks:
            rank.join(60)
            assert rank.exitcode == 0
        return result

    def kill(self, step, choices):
        """Kills some ranks soon after `step` is mirrored, and the rest a little later."""
        deadline = time.monotonic() + 120
        while max(self.mirrored) < step:
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.001)
        time.sleep(choices.uniform(0, 0.08))
        first = choices.sample(self._ranks, choices.randint(1, len(self._ranks)))
        for ranks, pause in (first, choices.uniform(0, 0.1)), (self._ranks, 0):
            for rank in ranks:
                rank.kill()
            time.sleep(pause)
        for rank in self._ranks:
            rank.join()
        return max(self.mirrored)


def play_trial(nodes, folder, beyond_mirrors, choices, wanted_losses, wanted_bits):
    """Returns words for what has happened."""
    used = choices.sample(nodes, choices.choice([3, 4]))
    mirrors = choices.choice([1, 2])
    placed = choices.sample(used + used[: RANKS - len(used)], RANKS)
    mirrored = Job(placed, folder, mirrors, quietly).kill(choices.randint(1, STEPS), choices)
    listed = sk.list_checkpoints(folder / "run")
    durable = max((info.step for info in listed if info.condition == "committed"), default=0)

    count = (
        choices.randint(mirrors + 1, len(used)) if beyond_mirrors else choices.randint(0, mirrors)
    )
    wiped = choices.sample(used, count)
    for node in wiped:
        node.wipe()
    survivors = [node for node in used if node not in wiped]
    size = choices.choice([RANKS, choices.choice([n for n in (2, 3, 5) if n >= len(survivors)])])
    placed = choices.sample(survivors + choices.choices(nodes, k=size - len(survivors)), size)
    step, is_local, lost_step, losses, bits = Job(placed, folder, mirrors).finish()

    assert step >= (durable if beyond_mirrors else mirrored)
    assert is_local or step == durable
    assert lost_step is None or lost_step > step
    if size == RANKS:
        assert bits == wanted_bits
    assert losses == pytest.approx({n: wanted_losses[n] for n in range(step + 1, STEPS + 1)}, 1e-5)
    assert sk.list_checkpoints(folder / "run")[-1].step == STEPS
    assert sk.verify(folder / "run", all=True, group=sk.ALONE).damage == []
    assert step == STEPS or not any(node.files() for node in set(placed))
    source = "the local tier" if is_local else "the run folder" if step else "the start"
    return f"wiped {count}", f"from {source}", "same size" if size == RANKS else "other size"


def main(folder, trials, beyond_mirrors):
    (folder / "local").mkdir()
    seen = collections.Counter()
    with cluster(NODES, folder / "local") as nodes:
        *_, losses, bits = Job(nodes, folder, 1).finish()
        assert losses[STEPS] < losses[1] / 2
        for trial in range(trials):
            # The nodes keep what the last trial has left, which is now another run's.
            shutil.rmtree(folder / "run")
            print(f"trial {trial}", file=sys.stderr)
            seen.update(
                play_trial(nodes, folder, beyond_mirrors, random.Random(trial), losses, bits)
            )
    print(dict(sorted(seen.items())))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), bool(int(sys.argv[3])))

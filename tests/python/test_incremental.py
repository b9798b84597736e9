"""A Checkpointer writes only what has changed, for a model with frozen weights."""

import json
import logging
import shutil

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, mlp, train
from format_reader import Checkpoint
from helpers import REPOSITORY, shardkeep
from ranks import on_ranks
from setups import mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk

FROZEN = REPOSITORY / "tests/frozen/format-2"


def fine_tuning(wrap=lambda model: model):
    model = torch.nn.Sequential(mlp(width=100_000).requires_grad_(False), torch.nn.Linear(3, 300))
    model = wrap(model)
    return {"model": model, "optim": torch.optim.AdamW(model[1].parameters())}


def step_and_save(run, state, step):
    train(state["model"], state["optim"])
    return run.save(state, step).result()


def room_of(folder):
    return sum(
        {file.stat().st_ino: file.stat().st_size for file in folder.glob("step*/*")}.values()
    )


@pytest.mark.parametrize("options", [{}, {"deferred": True}, {"background": False}])
def test_ten_checkpoints_take_the_room_of_two(path, options, caplog):
    state = fine_tuning()
    with caplog.at_level(logging.INFO, "shardkeep"), sk.Checkpointer(path, **options) as run:
        reports = [step_and_save(run, state, step) for step in range(1, 11)]
    changed = 3 * sum(parameter.nbytes for parameter in state["model"][1].parameters())
    # The optimizer's settings and the footer take the rest.
    assert all(changed < report.bytes_written < changed + 2000 for report in reports[2:])
    assert room_of(path) < 2.2 * reports[0].bytes_written
    assert reports[-1].bytes_reused == reports[-1].timing.job_bytes_reused > 3_600_000
    assert sk.list_checkpoints(path)[-1].bytes_reused == reports[-1].bytes_reused
    assert " written and 3.4 MiB reused in " in caplog.messages[-1]
    assert shardkeep("ls", path).stdout.endswith(" written, 3.4 MiB reused\n")
    newest = json.loads(shardkeep("ls", path, "--json").stdout)[-1]
    assert newest["bytes_written"] == reports[-1].bytes_written
    assert newest["bytes_reused"] == reports[-1].bytes_reused

    alone = shutil.copytree(reports[-1].path, path.parent / "alone")
    shutil.rmtree(path)
    assert_same(sk.read(alone)["model"], state["model"].state_dict())
    weight = Checkpoint(alone).state()["model"]["1.weight"]
    assert weight.data == state["model"][1].weight.detach().numpy().tobytes()


def test_a_write_that_torch_does_not_see_is_saved(path):
    state = fine_tuning()
    with sk.Checkpointer(path, keep_last=2) as run:
        for step in range(1, 9):
            if step > 4:
                state["model"][0][0].weight.numpy().view("uint32")[step * 1111, 2] ^= 1
            step_and_save(run, state, step)
            assert_same(sk.read(path)["model"], state["model"].state_dict())


def test_the_option_turns_it_off(path):
    state = fine_tuning()
    with sk.Checkpointer(path, incremental=False) as run:
        assert [step_and_save(run, state, step).bytes_reused for step in range(4)] == [0] * 4


@pytest.mark.parametrize("is_sharded", [True, False])
@on_ranks(3)
def test_a_restarted_job_goes_on_sharing(path, is_sharded):
    def begin():
        state = fine_tuning(fully_shard if is_sharded else lambda model: model)
        return state | {"rng": sk.RngState()}

    for first in 1, 4:
        state = begin()
        with sk.Checkpointer(path, keep_last=2) as run:
            assert run.resume(state).step == first - 1
            reports = [step_and_save(run, state, step) for step in range(first, first + 3)]
    assert all(report.timing.job_bytes_reused > 3_600_000 for report in reports)
    whole = sk.gather({"model": state["model"]})
    if dist.get_rank() == 0:
        assert_same(sk.read(path, ["model"]), whole)


@pytest.mark.parametrize("keys_of", [range, lambda step: range(step % 3 // 2)])
def test_keys_may_come_and_go_before_the_model(path, keys_of):
    base = torch.randn(500_000)
    with sk.Checkpointer(path, keep_last=2) as run:
        for step in range(1, 10):
            state = {"log": {f"k{i}": step for i in keys_of(step)}, "a": base, "b": base[:9] + 1}
            report = run.save(state, step).result()
            assert step < 6 or report.bytes_reused > base.nbytes
            assert_same(sk.read(path), state)
            assert Checkpoint(report.path).state()["a"].data == base.numpy().tobytes()
    assert sk.verify(path, all=True).damage == []


def test_jobs_that_save_only_once_learn_from_the_run(path):
    state = {"teacher": torch.randn(500_000), "student": torch.randn(250_000)}
    reused = []
    for step in range(1, 7):
        with sk.Checkpointer(path) as run:
            run.resume(state)
            state["student"] += 1
            reused.append(run.save(state, step).result().bytes_reused > 2_000_000)
    assert reused == [False] * 3 + [True] * 3


def test_nothing_lingers_of_a_ranks_own_keys(path):
    base, secret = torch.randn(500_000), torch.randn(20_000)
    with sk.Checkpointer(path, keep_last=1) as run:
        for step in range(1, 6):
            own = {"secret": secret} if step < 5 else {"others": secret + 1}
            run.save({"base": base, "own": sk.PerRank(own)}, step).result()
    assert all(secret.numpy().tobytes() not in file.read_bytes() for file in path.glob("step*/*"))


def frozen_tensors(step):
    """`base` never changes, `late` stops at step 2, and `small` begins at step 6."""
    return {
        "base": (counting(300_000, dtype=torch.int32) % 251).to(torch.uint8),
        "late": (counting(140_000, dtype=torch.int32) % 241 + min(step, 2)).to(torch.uint8),
        "small": counting(6) + max(step, 5),
    }


def save_frozen_sample(path):
    """On two ranks, makes what tests/frozen/format-2 has."""
    with sk.Checkpointer(path, keep_last=1) as run:
        for step in range(1, 7):
            tensors = frozen_tensors(step)
            state = {k: distribute_tensor(v, mesh(2), [Shard(0)]) for k, v in tensors.items()}
            state = {"passing": 1} | state if step in (4, 5) else state
            run.save(state | {"own": sk.PerRank(10 * step + dist.get_rank())}, step).result()


def test_the_frozen_sample_of_format_2_reads_whole():
    """It has files of three saves, an outdated record and shifted entries. It never changes."""
    (info,) = sk.list_checkpoints(FROZEN)
    assert (FROZEN / info.name / "index.pb").read_bytes().startswith(b"\x08\x02")
    assert info.bytes_reused > 440_000
    assert sk.verify(FROZEN).damage == []
    got = sk.read(FROZEN)
    assert got.pop("own").all == {0: 60, 1: 61}
    assert_same(got, frozen_tensors(6))
    by_the_docs = Checkpoint(FROZEN / info.name).state()
    assert all(by_the_docs[key].data == got[key].numpy().tobytes() for key in got)

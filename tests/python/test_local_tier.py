"""The local tier from Python, in real jobs. tests/dcp/tier has the rules."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, mlp, train
from helpers import run, shardkeep
from ranks import ENVIRONMENT, launcher, on_ranks
from setups import mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

# Saves steps up to argv[3] with a node for each rank, and ends as argv[4] says.
PROGRAM = """
import logging, os, signal, sys, torch, shardkeep as sk
logging.basicConfig(level=logging.INFO)
root, nodes, last, ending = sys.argv[1:]
if "TORCHELASTIC_RUN_ID" in os.environ:
    torch.distributed.init_process_group("gloo")
rank, size = (int(os.environ.get(a) or os.environ.get(b) or c) for a, b, c in (
    ("RANK", "OMPI_COMM_WORLD_RANK", 0), ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", 1)))
own = torch.arange(3_600_000.0).chunk(size)[rank]
state = {"w": sk.Sharded(own.clone(), (3_600_000,), (int(own[0]),))}
run = sk.Checkpointer(root, local=f"{nodes}/{rank}", durable_every=4)
resumed = run.resume(state)
assert torch.equal(state["w"].local, own + resumed.step)
if rank == 0:
    print(resumed.step, resumed.local, resumed.lost_step, flush=True)
for step in range(resumed.step + 1, int(last) + 1):
    state["w"].local.add_(1)
    run.save(state, step)
if ending == "killed":
    run.wait()
    os.kill(os.getpid(), signal.SIGKILL)
if ending == "closed":
    run.close()
if ending == "raising":
    with run:
        raise ValueError("the loss is NaN")
"""


@pytest.fixture
def nodes():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def play(start, root, nodes, last, ending):
    (program := root.with_name("program.py")).write_text(PROGRAM)
    variables = (f"{name}={value}" for name, value in ENVIRONMENT.items())
    status = 0 if ending in ("closed", "open") else None
    return run("env", *variables, *start, program, root, nodes, last, ending, status=status)


def steps_in(root):
    return [info.step for info in sk.list_checkpoints(root)]


@pytest.mark.parametrize("name", ["torchrun", pytest.param("mpirun", marks=pytest.mark.mpi)])
def test_a_job_outlives_a_node_and_goes_on_with_fewer(path, nodes, name):
    play(launcher(name, 3), path, nodes, 6, "killed")
    assert steps_in(path) == [4]
    (nodes / "0").rename(nodes / "lost")
    (nodes / "2").rename(nodes / "0")
    second = play(launcher(name, 2), path, nodes, 9, "closed")
    assert second.stdout == "6 True None\n"
    assert "resumed at step 6 from the local tier" in second.stderr
    assert "on 2 nodes, with 1 mirror" in second.stderr
    assert steps_in(path) == [4, 6, 8, 9]
    assert torch.equal(sk.read(path)["w"], torch.arange(3_600_000.0) + 9)
    assert not [*nodes.glob("[01]/*")]


@pytest.mark.parametrize(
    ("name", "ending"),
    [("torchrun", "raising"), pytest.param("mpirun", "open", marks=pytest.mark.mpi)],
)
def test_a_job_that_does_not_close_leaves_its_last_step_in_the_run_folder(
    path, nodes, name, ending
):
    ended = play(launcher(name, 2), path, nodes, 3, ending)
    assert steps_in(path) == [3], ended.stderr


def test_ls_and_prune(path, nodes):
    assert play([sys.executable], path, nodes, 6, "killed").returncode == -signal.SIGKILL
    local = nodes / "0"
    assert f"--local '{local}'" in shardkeep("ls", path).stderr
    assert shardkeep("ls", path, "--local", local).stdout.endswith("  in the local tier\n")
    listed = json.loads(shardkeep("ls", path, "--local", local, "--json").stdout)
    assert [(one["step"], one.get("local")) for one in listed][-1] == (6, True)
    assert sk.list_checkpoints(path, local=local)[-1].local
    assert 6 not in [info.step for info in sk.prune(path, local=local)]

    with sk.Checkpointer(path) as without:
        with pytest.warns(sk.CheckpointWarning, match="set the option `local`"):
            assert without.resume({"w": torch.zeros(3_600_000)}).step == 4
        without.save({"w": torch.zeros(3)}, 5)
    assert " from the local tier\n" in shardkeep("prune", path, "--local", local).stdout
    assert os.listdir(local) == []


@pytest.mark.parametrize("deferred", [False, True])
@on_ranks(2)
def test_live_objects_come_back_from_the_tier(path, nodes, deferred):
    def make(seed):
        model = fully_shard(mlp(seed), mesh=mesh(2))
        return {
            "model": model,
            "optim": torch.optim.AdamW(model.parameters()),
            "rng": sk.RngState(),
        }

    def numbers(state):
        return state["model"].state_dict(), state["optim"].state_dict(), torch.rand(3)

    saved, loaded = make(0), make(1)
    local = nodes / str(dist.get_rank())
    with sk.Checkpointer(path, local=local, durable_every=100, deferred=deferred) as checkpointer:
        for step in 1, 2, 3:
            train(saved["model"], saved["optim"])
            handle = checkpointer.save(saved, step)
        assert handle.result().local
        wanted = numbers(saved)
        assert checkpointer.steps() == [3]
        assert checkpointer.resume(loaded).local
        assert_same(numbers(loaded), wanted)


def test_a_missing_folder_falls_back_to_the_run_folder(path, nodes):
    ended = play([sys.executable], path, nodes / "not mounted", 2, "closed")
    assert "not mounted/0': No such file or directory" in ended.stderr
    assert steps_in(path) == [1, 2]


@pytest.mark.parametrize("leave", ["sys.exit()", "run.close(); sys.exit()"])
def test_a_forked_child_leaves_the_tier_to_its_parent(path, nodes, leave):
    program = f"""
import os, sys, shardkeep as sk
run = sk.Checkpointer(sys.argv[1], local=sys.argv[2], durable_every=9)
run.save({{"a": 1}}, 1)
run.wait()
if os.fork() == 0:
    try:
        {leave}
    except sk.Error:
        sys.exit()
assert os.wait()[1] == 0
assert [info.local for info in run.checkpoints()] == [True]
run.close()
"""
    run(sys.executable, "-c", program, path, nodes)
    assert steps_in(path) == [1]


def test_a_child_that_outlives_a_killed_job_does_not_hold_up_the_next(path, nodes):
    program = """
import os, signal, sys, shardkeep as sk
run = sk.Checkpointer(sys.argv[1], local=sys.argv[2], durable_every=9)
run.save({"a": 1}, 1).result()
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
"""
    command = [sys.executable, "-c", program, path, nodes]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as killed:
        killed.stdout.readline()
        assert killed.wait() == -signal.SIGKILL
        with sk.Checkpointer(path, local=nodes) as run:
            assert run.resume({"a": 0}).step == 1
        assert steps_in(path) == [1]

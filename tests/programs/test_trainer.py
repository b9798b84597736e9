"""The example trainer stops and resumes without a trace, on any number of ranks."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest
from format_reader import Checkpoint
from helpers import ALLOW_ROOT, MPIRUN, REPOSITORY, TRAIN, children_of, flip, mpirun, run, shardkeep

TEXT = REPOSITORY / "docs" / "format.md"
HALF, END = 4, 8
KILLS = 50


def train(ranks, path, steps, *options):
    """Returns what Shardkeep logged, and the losses, which are printed to their last bit."""
    result = mpirun(ranks, TRAIN, *options, path, steps, TEXT)
    return result.stderr, [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]


def start(path, steps, *options):
    command = map(str, [*MPIRUN, "-n", 2, TRAIN, *options, path, steps, TEXT])
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(list(command), env=os.environ | ALLOW_ROOT, text=True, **streams)


def read_until(job, pattern):
    seen = []
    for line in job.stdout:
        seen.append(line)
        if re.search(pattern, line):
            return seen
    raise AssertionError("".join(seen))


def listed(root):
    return json.loads(shardkeep("ls", root, "--json").stdout)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def uninterrupted(folder):
    log, losses = train(2, folder / "end", END, "--dropout", 0)
    assert "starting afresh" in log
    assert len(losses) == END
    return losses


@pytest.fixture(scope="module")
def half(folder):
    train(2, folder / "half", HALF, "--dropout", 0, "--save-every", 2)
    return folder / "half"


@pytest.fixture
def path(half, tmp_path):
    return shutil.copytree(half, tmp_path / "run", symlinks=True)


def test_the_loss_goes_down(uninterrupted):
    assert uninterrupted[-1] < 0.8 * uninterrupted[0]


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_on_other_ranks(uninterrupted, path, ranks):
    log, losses = train(ranks, path, END, "--dropout", 0)
    assert f"resumed at step {HALF}" in log
    assert Checkpoint(path / "latest").world_size == ranks
    # On another number of ranks, gradients are added up in another order.
    assert losses == pytest.approx(uninterrupted[HALF:], rel=1e-4)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(folder, uninterrupted, path):
    flip(max((path / "latest").glob("*.shard")), 0)
    log, losses = train(2, path, END, "--dropout", 0)
    assert f"STEP {HALF} IS DAMAGED" in log
    assert losses == uninterrupted[2:]
    assert "identical" in shardkeep("diff", folder / "end", path).stdout


def test_fine_tuning_takes_the_weights_alone(uninterrupted, half, tmp_path):
    log, losses = train(3, tmp_path, 1, "--initial", half)
    assert "starting at step 0 from" in log
    assert losses[0] < 0.9 * uninterrupted[0]


def test_killed_at_random_moments_it_ends_with_the_same_bits(tmp_path):
    moments = random.Random(1)
    # With a save at every step, one is nearly always under way.
    options = ("--save-every", 1)
    interrupted = 0
    for kill in range(KILLS):
        with start(tmp_path / "killed", 1_000_000, *options) as job:
            # On a busy machine, the first save may begin long after the resume.
            read_until(job, ["resumed at|starting afresh", r"^step +\d+ ", "saved step"][kill % 3])
            time.sleep(moments.uniform(0, 0.15))
            os.kill(moments.choice(children_of(job.pid)), signal.SIGKILL)
            assert "DAMAGED" not in job.communicate(timeout=60)[0]
        if (tmp_path / "killed").exists():
            interrupted += any(e["condition"] == "unfinished" for e in listed(tmp_path / "killed"))
    assert interrupted > 0

    end = listed(tmp_path / "killed")[-1]["step"] + 20
    assert len(train(2, tmp_path / "killed", end, *options)[1]) == 20
    train(2, tmp_path / "control", end)
    assert "identical" in shardkeep("diff", tmp_path / "killed", tmp_path / "control").stdout
    kept = listed(tmp_path / "killed")
    assert len(kept) <= 3
    assert {entry["condition"] for entry in kept} == {"committed"}
    assert kept[-1]["epoch"] > 0


def test_a_signal_to_mpirun_saves_and_stops(tmp_path):
    with start(tmp_path, 1_000_000, "--save-every", 1_000_000) as job:
        seen = "".join(read_until(job, r"^step +3 "))
        job.send_signal(signal.SIGUSR1)
        seen += job.stdout.read()
    assert job.returncode == 0, seen
    last = max(map(int, re.findall(r"step +(\d+)  loss", seen)))
    assert [entry["step"] for entry in listed(tmp_path)] == [last]


def test_the_trace_has_every_ranks_phases_and_survives_a_torn_end(path, tmp_path):
    trace = tmp_path / "traces" / "trace.json"
    train(2, path, HALF + 1, "--trace", trace)
    trace.write_bytes(trace.read_bytes()[:-3] + b',\n{"name":"tor')
    train(2, path, HALF + 2, "--trace", trace)
    slices = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    for track in 1, 2:
        own = [event for event in slices if event["tid"] == track]
        calls = [event for event in own if " step " in event["name"]]
        titles = ["load step 4", "save step 5", "load step 5", "save step 6"]
        assert [call["name"] for call in calls] == titles
        phases = own[own.index(calls[-1]) + 1 :]
        assert [phase["name"] for phase in phases] == [
            "capture",
            "plan",
            "stage",
            "write",
            "commit",
        ]
        assert sum(phase["dur"] for phase in phases) == calls[-1]["dur"]
        assert phases[0]["ts"] == calls[-1]["ts"]


def test_the_demo():
    shown = run(REPOSITORY / "examples/demo.sh").stdout
    assert "resumed at step 80" in shown
    assert "resumed at step 233 from the local tier" in shown

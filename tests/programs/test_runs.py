"""`shardkeep ls` and `shardkeep prune`, and the format of a run folder."""

import json
import shutil
import time

import pytest
from format_reader import Checkpoint
from helpers import JOB, counting, flip, mpirun, shardkeep


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "run"
    mpirun(2, JOB, "fill-run", path, 11)
    return path


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run", symlinks=True)


def listed(run, status=0):
    return json.loads(shardkeep("ls", run, "--json", status=status).stdout)


def steps(run):
    return [entry["step"] for entry in listed(run)]


def folder(run, step):
    (found,) = run.glob(f"step-{step:09}-*")
    return found


def test_ls_shows_each_checkpoint_in_order(run):
    entries = listed(run)
    assert [entry["sequence"] for entry in entries] == steps(run) == list(range(1, 12))
    assert abs(entries[1].pop("time") - time.time()) < 3600
    size = sum(path.stat().st_size for path in folder(run, 2).glob("*.shard"))
    assert entries[1] == {
        "name": folder(run, 2).name,
        "step": 2,
        "condition": "committed",
        "pinned": True,
        "sequence": 2,
        "parent": folder(run, 1).name,
        "bytes": size,
        "bytes_written": size,
        "bytes_reused": 0,
        "epoch": 0,
        "tag": "\x1b[31mred",
        "metrics": {"loss": 1.5},
    }
    lines = shardkeep("ls", run).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["STEP", *map(str, range(1, 12))]
    assert lines[2].endswith(r"pinned, epoch 0, tag '\x1b[31mred', loss 1.5")


def test_the_format_page_is_enough_to_find_the_newest(run):
    newest = max(map(Checkpoint, run.glob("step-*")), key=lambda checkpoint: checkpoint.sequence)
    assert (newest.step, newest.state()) == (11, {"w": counting(8, base=11)})
    assert (run / "latest").resolve() == folder(run, 11)
    assert "identical" in shardkeep("diff", run, folder(run, 11)).stdout


def test_prune_keeps_what_the_rules_say(run):
    rules = ("--keep-last", 2, "--keep-every", 4, "--keep-best", 1, "--metric", "loss")
    planned = shardkeep("prune", run, *rules, "--dry-run").stdout
    assert len(steps(run)) == 11
    assert shardkeep("prune", run, *rules).stdout == planned.replace("would remove", "removed")
    assert "would remove 5 checkpoints" in planned
    assert steps(run) == [2, 3, 4, 8, 10, 11]
    assert len(list(run.iterdir())) == 7


def test_damaged_and_unfinished_ones_are_shown_and_left(run):
    flip(folder(run, 11) / "index.pb", 0)
    unfinished = folder(run, 5)
    (unfinished / "index.pb").rename(unfinished / f"{unfinished.name[-16:]}.pending")
    assert "DAMAGED" in shardkeep("ls", run, status=1).stdout
    shardkeep("prune", run, "--keep-last", 1)
    conditions = {entry["step"]: entry["condition"] for entry in listed(run, status=1)}
    assert conditions == {2: "committed", 5: "unfinished", 10: "committed", 11: "damaged"}
    assert "(unfinished)" in shardkeep("prune", run, "--unfinished").stdout
    assert not unfinished.exists()


def test_converting_a_checkpoint_in_place_keeps_its_place_in_the_run(run):
    shardkeep("convert", folder(run, 9), folder(run, 9), "--world-size", 3, "--overwrite")
    assert steps(run) == list(range(1, 12))
    shardkeep("prune", run, "--keep-last", 1)
    assert len(list(run.iterdir())) == 3


@pytest.mark.parametrize(
    ("rules", "error"),
    [
        ((), "say what to keep"),
        (("--keep-last", 0), "at least 1"),
        (("--keep-last", "x"), "--keep-last"),
        (("--keep-best", 1), "--metric"),
        (("--keep-best", 1, "--metric", "los"), "no checkpoint has the metric 'los'"),
    ],
)
def test_a_mistake_removes_nothing(run, rules, error):
    assert error in shardkeep("prune", run, *rules, status=2).stderr
    assert len(steps(run)) == 11


def test_a_folder_that_is_no_run(tmp_path):
    assert "no checkpoints" in shardkeep("ls", tmp_path).stdout
    assert "absent" in shardkeep("ls", tmp_path / "absent", status=2).stderr
    assert "absent" in shardkeep("prune", tmp_path / "absent", "--keep-last", 1, status=2).stderr

"""Jobs of real processes under mpirun. job.cc describes the commands."""

import bisect
import re
import shutil

import numpy as np
import pytest
from format_reader import Checkpoint, read
from helpers import JOB, SHARDKEEP, contents, counting, flip, mpirun, outcomes, shardkeep
from safetensors.numpy import save_file

OLD, NEW = 0, 1_000_000
NOBODY = -1


def filled(base):
    return {"w": counting(1 << 18, base=base)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("mpi") / "original"
    mpirun(2, JOB, "fill", path, OLD, NOBODY, 0)
    return path


@pytest.fixture
def existing(original, tmp_path):
    return shutil.copytree(original, tmp_path / "existing")


@pytest.mark.parametrize(("savers", "loaders"), [(1, 3), (4, 2), (3, 5)])
def test_random_states_load_on_another_world_size(tmp_path, savers, loaders):
    for command, ranks in ("random-save", savers), ("random-load", loaders):
        result = mpirun(ranks, JOB, command, tmp_path, 12)
        assert outcomes(result) == dict.fromkeys(range(ranks), "OK")
    # Random layouts are a test of the format's description too.
    for path in tmp_path.iterdir():
        checkpoint = Checkpoint(path)
        assert checkpoint.world_size == savers
        assert len(checkpoint.state()) > 0


def kill_during_save(original, path, rank, call):
    """Overwrites a copy of `original`. Returns whether the rank died, and the values left."""
    shutil.copytree(original, path)
    result = mpirun(2, JOB, "fill", path, NEW, rank, call, status=None)
    died = result.returncode != 0
    assert died == ("signal 9" in result.stderr), result.stdout + result.stderr
    state = read(path)
    assert state in (filled(OLD), filled(NEW))
    shardkeep("verify", path)
    return died, OLD if state == filled(OLD) else NEW


def test_killing_rank_0_leaves_all_old_or_all_new(original, tmp_path):
    seen = {}

    def values_left(call):
        if call not in seen:
            seen[call] = kill_during_save(original, tmp_path / str(call), 0, call)
        return seen[call][1]

    # The number of calls depends on the depth of the path, so search for the one that publishes.
    first_new = bisect.bisect_left(range(128), NEW, lo=1, key=values_left)
    assert seen[first_new - 1] == (True, OLD)
    assert seen[first_new] == (True, NEW)
    assert values_left(3) == OLD
    assert values_left(first_new + 2) == NEW

    # What the dead job left behind does not get in the way of the next.
    path = tmp_path / str(first_new - 1)
    mpirun(3, JOB, "fill", path, NEW, NOBODY, 0)
    assert read(path) == filled(NEW)


@pytest.mark.parametrize("call", [1, 3, 5])
def test_killing_another_rank_leaves_all_old(original, tmp_path, call):
    assert kill_during_save(original, tmp_path / "path", 1, call) == (True, OLD)


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("full", r"RESOURCE_EXHAUSTED: rank 2: cannot write '.*\.shard': No space left"),
        ("shape", r"INVALID_ARGUMENT: .*'w'.* \[8\] on rank 0 and float32 \[9\] on rank 2"),
    ],
    ids=["full", "shape"],
)
def test_one_ranks_error_is_every_ranks(original, existing, how, error):
    printed = outcomes(mpirun(3, JOB, "fail", existing, how, status=1))
    assert printed == dict.fromkeys(range(3), printed[0])
    assert re.match(error, printed[0])
    assert contents(existing) == contents(original)


def test_a_frozen_rank_is_named(existing):
    printed = outcomes(mpirun(3, JOB, "fail", existing, "frozen", status=1))
    # Rank 2 may print too, since mpirun wakes it before ending it.
    assert printed[0] == printed[1]
    assert printed[0].startswith("DEADLINE_EXCEEDED: no heartbeat from rank 2")
    assert read(existing) == filled(OLD)


def test_a_rank_that_misses_the_first_call_is_named(original, existing):
    printed = outcomes(mpirun(3, JOB, "fail", existing, "absent", status=1))
    assert printed.keys() == {0, 1}
    assert printed[0] == printed[1]
    assert printed[0].startswith("DEADLINE_EXCEEDED: no word from rank 2 within 2 s")
    assert contents(existing) == contents(original)


def test_a_rank_that_comes_within_rank_0s_deadline_is_in_time(existing):
    assert outcomes(mpirun(3, JOB, "fail", existing, "late")) == dict.fromkeys(range(3), "OK")
    assert read(existing) == {"w": counting(8)}


def test_groups_save_at_the_same_time(tmp_path):
    assert outcomes(mpirun(5, JOB, "groups", tmp_path)) == dict.fromkeys(range(5), "OK")
    for group, size in (0, 3), (1, 2):
        checkpoint = Checkpoint(tmp_path / str(group))
        assert checkpoint.world_size == size
        assert checkpoint.state() == {"w": counting(4, base=10 * group)}


def test_forgetting_to_initialise_mpi_is_refused(tmp_path):
    result = mpirun(2, JOB, "forgetful", tmp_path / "path")
    assert len(re.findall(r"^INVALID_ARGUMENT: .*Call MPI_Init", result.stdout, re.M)) == 2
    assert not (tmp_path / "path").exists()


def test_one_process_needs_no_mpi(tmp_path):
    assert mpirun(1, JOB, "forgetful", tmp_path).stdout == "OK\n"
    assert read(tmp_path) == {"x": 1}


def check_as_alone(*args, status):
    assert mpirun(3, SHARDKEEP, *args, status=status).stdout == (
        shardkeep(*args, status=status).stdout
    )


def test_verify_prints_once(existing):
    check_as_alone("verify", existing, status=0)
    flip(max(existing.glob("*.shard")), 100_000)
    check_as_alone("verify", existing, status=1)


def test_diff_prints_once(original, existing):
    check_as_alone("diff", original, existing, status=0)
    mpirun(1, JOB, "fill", existing, NEW, NOBODY, 0)
    check_as_alone("diff", original, existing, status=1)


def test_convert_prints_once(original, tmp_path):
    command = (SHARDKEEP, "convert", original, tmp_path, "--world-size", 5)
    assert mpirun(3, *command).stdout.count("checkpoint of 5 ranks") == 1
    assert Checkpoint(tmp_path).world_size == 5
    assert read(tmp_path) == filled(OLD)
    assert mpirun(3, *command, status=2).stderr.count("already holds a checkpoint") == 1


def test_a_large_message_to_a_rank_that_has_failed_holds_nobody_up(existing):
    first = [SHARDKEEP, "verify", existing, "--threads", 0]
    others = ["-n", 2, SHARDKEEP, "verify", "x" * 100_000]
    assert "`threads`" in mpirun(1, *first, ":", *others, status=2, timeout=60).stderr


def test_different_safetensors_files_under_one_path_are_not_mixed(tmp_path):
    # Each rank has a folder of its own, which stands for a disk of its own.
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        save_file({"w": np.full(4, rank, np.float32)}, tmp_path / str(rank) / "model.safetensors")
    command = [SHARDKEEP, "convert", "/proc/self/cwd/model.safetensors", tmp_path / "mixed"]
    first, second = (["--wdir", tmp_path / str(rank), *command] for rank in range(2))
    assert "not shared" in mpirun(1, *first, ":", "-n", 1, *second, status=2).stderr

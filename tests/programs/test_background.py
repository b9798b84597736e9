"""Background saves in real processes, whose MPI is not thread-safe."""

from format_reader import read
from helpers import JOB, counting, figures, mpirun, outcomes

MIB = 1 << 20


def test_saves_between_barriers_hold_one_share_and_no_more_over_time(tmp_path):
    result = mpirun(2, JOB, "repeat", tmp_path)
    assert outcomes(result) == {0: "OK", 1: "OK"}
    first, last = figures(result, "first"), figures(result, "last")
    for rank in range(2):
        assert 64 * MIB <= first[rank] <= 72 * MIB
        # The eight worker threads each keep one buffer of 4 MiB.
        assert last[rank] <= first[rank] + (32 + 4) * MIB


def test_a_normal_exit_finishes_the_save(tmp_path):
    mpirun(3, JOB, "leave", tmp_path, "slow")
    assert read(tmp_path) == {"w": counting(8)}


def test_a_failure_that_nobody_asked_about_fails_the_process(tmp_path):
    result = mpirun(3, JOB, "leave", tmp_path, "full", status=1)
    assert outcomes(result) == dict.fromkeys(range(3), "OK")
    assert "shardkeep: error: a save in the background failed: rank 2" in result.stderr
    assert not (tmp_path / "index.pb").exists()


def test_a_forked_child_neither_waits_for_the_save_nor_disturbs_it(tmp_path):
    assert outcomes(mpirun(2, JOB, "fork", tmp_path / "c", timeout=60)) == {0: "OK", 1: "OK"}
    assert read(tmp_path / "c") == {"w": counting(8)}
    for name in "c-1", "c-1-child":
        assert read(tmp_path / name) == {"w": counting(1, base=1)}

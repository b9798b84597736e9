"""Tensors that move between real processes under mpirun. job.cc describes the commands."""

import re

import pytest
from helpers import JOB, figures, mpirun, outcomes

MIB = 1 << 20
LAYERS = 96 * MIB


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    path = tmp_path_factory.mktemp("transfers") / "layers"
    mpirun(4, JOB, "rchar", path, "save")
    return path


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_random_states_move_every_way(tmp_path, ranks):
    result = mpirun(ranks, JOB, "random-move", tmp_path, 25)
    assert outcomes(result) == dict.fromkeys(range(ranks), "OK")


@pytest.mark.parametrize("how", ["columns", "whole"])
def test_an_exchange_reads_each_block_once(layers, how):
    asked = figures(mpirun(8, JOB, "rchar", layers, how), "rchar")
    assert len(asked) == 8
    assert LAYERS <= sum(asked.values()) <= 1.1 * LAYERS


def test_more_than_4_gib_arrive_exactly():
    assert outcomes(mpirun(2, JOB, "huge")) == {0: "OK", 1: "OK"}


def test_no_rank_holds_more_than_its_shards_and_the_budget(tmp_path):
    result = mpirun(3, JOB, "budget", tmp_path)
    for call in ("rank0", "exchange", "reshard", "gather", "scatter"):
        peaks = figures(result, call)
        if call == "gather":
            peaks[0] -= 1024 * MIB
        assert len(peaks) == 3
        # The budget, and a little for threads, plans and MPI.
        assert max(peaks.values()) < 40 * MIB, call


def test_a_failure_during_the_transfers_leaves_mpi_usable(layers):
    printed = outcomes(mpirun(3, JOB, "stream", layers, "failing", status=1))
    assert printed == dict.fromkeys(range(3), printed[0])
    assert re.match(r"UNAVAILABLE: rank 2: cannot read .*partly overwritten", printed[0])


def test_a_rank_that_freezes_during_the_transfers_is_named(layers):
    printed = outcomes(mpirun(3, JOB, "stream", layers, "frozen", status=1))
    # Rank 2 may print too, since mpirun wakes it before ending it.
    assert printed[0] == printed[1]
    assert re.match(r"DEADLINE_EXCEEDED: no heartbeat from rank 2.*partly overwritten", printed[0])

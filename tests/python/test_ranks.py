"""Where ranks come from, and what becomes of one rank's failure."""

import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from checks import counting, run_program
from ranks import on_ranks

import shardkeep as sk


class Raising:
    def state_dict(self):
        raise RuntimeError("out of order")

    load_state_dict = state_dict


@pytest.mark.parametrize("culprit", [0, 1])
@on_ranks(3)
def test_one_ranks_mistake_is_every_ranks_error(path, culprit):
    good = {"w": counting(3)}
    sk.save(good, path)
    run = sk.Checkpointer(path / "run")
    calls = [
        lambda state, **options: sk.save(state, path, overwrite=True, **options),
        lambda state, **options: sk.async_save(state, path, overwrite=True, **options),
        lambda state, **options: sk.load(state, path, **options),
        lambda state, **options: sk.gather(state, **options),
        lambda state, **options: sk.scatter(state, good, **options),
        lambda state, **options: sk.reshard(good, state, **options),
        lambda state, threads=1: run.save(state, threads),
    ]
    mine = dist.get_rank() == culprit
    for call in calls:
        with pytest.raises(sk.Error, match=f"rank {culprit}: .*'x': RuntimeError: out of order"):
            call(good | {"x": Raising()} if mine else good)
        with pytest.raises(sk.ArgumentError, match=f"rank {culprit}: .*an integer, not 'many'"):
            call(good, threads="many" if mine else 1)
        call(good)
        run.wait()


@on_ranks(2)
def test_a_failure_to_put_values_back_is_shared_too(path):
    sk.save({"odd": sk.PerRank(time.gmtime(0) if dist.get_rank() else 0)}, path, allow_pickle=True)
    with pytest.raises(sk.ArgumentError, match=r"rank 1: 'odd'.*allow_pickle"):
        sk.load({"odd": sk.PerRank(None)}, path)


@on_ranks(3)
def test_an_absent_rank_is_named(path):
    group = dist.new_group()
    if dist.get_rank() < 2:
        with pytest.raises(sk.TimeoutError, match="no word from rank 2"):
            sk.save({"n": 1}, path, group=group, absent_timeout=1 + 9 * dist.get_rank())
    dist.barrier()


@pytest.mark.parametrize("waiter", [0, 1])
@pytest.mark.parametrize("call", ["save", "async_save", "load", "deferred"])
@on_ranks(2)
def test_ctrl_c_ends_a_wait_for_another_rank(path, call, waiter):
    group = dist.new_group()
    sk.async_save({"n": 1}, path, group=group).result()
    calls = {
        "save": lambda: sk.save({"n": 2}, path, overwrite=True, group=group),
        "async_save": lambda: sk.async_save({"n": 2}, path, overwrite=True, group=group),
        "load": lambda: sk.load({"n": 0}, path, group=group),
        "deferred": lambda: sk.async_save({}, path / "x", group=group, deferred=True).result(),
    }
    if dist.get_rank() == waiter:
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            calls[call]()
    dist.barrier()
    if dist.get_rank() != waiter and call == "deferred":
        calls[call]()
    elif dist.get_rank() != waiter:
        with pytest.raises(sk.TimeoutError, match=f"rank {waiter}: interrupted"):
            calls[call]()
    assert sk.read(path) == {"n": 1}
    # All ranks have now made the call, so the group can go on.
    sk.save({"n": 3}, path / "after", group=group)


@on_ranks(2)
def test_saves_back_to_back_beside_the_trainers_collectives(path):
    with sk.Checkpointer(path, keep_last=2) as run:
        for step in range(20):
            run.save({"w": counting(1000) + step}, step)
            dist.all_reduce(total := torch.ones(1))
            assert total == 2
    dist.barrier()
    assert run.steps() == [18, 19]


def large_transfers():
    rank, size = dist.get_rank(), 5 << 20
    own = sk.Sharded(torch.zeros(size), (3 * size,), (rank * size,))
    copy = torch.zeros(3 * size)
    sk.scatter({"own": own, "copy": copy}, dict.fromkeys(("own", "copy"), counting(3 * size)))
    full = sk.gather({"own": own})
    return torch.equal(copy, counting(3 * size)) and (rank > 0 or torch.equal(full["own"], copy))


def test_transfers_of_many_steps(jobs):
    assert jobs(3).run(large_transfers) == [True] * 3


def test_a_group_that_cannot_move_cpu_tensors_and_tcp(tmp_path, path):
    """As with NCCL alone. Any use of the group's own backend would fail."""
    source = """
        import torch.distributed as dist
        dist.init_process_group("cuda:gloo")
        try:
            dist.all_reduce(torch.ones(1))
            sys.exit("the group has a CPU backend")
        except RuntimeError:
            pass
        rank = dist.get_rank()
        state = {"w": sk.Sharded(torch.full((1, 2), rank), (2, 2), (rank, 0))}
        sk.async_save(state, sys.argv[1]).result()
        columns = {"w": sk.Sharded(torch.full((2, 1), 7), (2, 2), (0, rank))}
        for mode in "exchange", "rank0":
            sk.load(columns, sys.argv[1], mode=mode)
        sk.reshard(columns, state)
        sk.scatter(state, sk.gather(columns))
        assert columns["w"].local.tolist() == [[0], [1]]
        assert state["w"].local.tolist() == [[rank, rank]]
    """
    run_program(tmp_path, source, path, ranks=2, SHARDKEEP_SOCKET_IFNAME="lo")


@pytest.mark.parametrize("broken", ["01", "1"])
def test_the_default_load_does_without_gloo(tmp_path, path, broken):
    source = """
        import os, warnings
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if str(dist.get_rank()) in sys.argv[2]:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        sk.save({"w": (saved := torch.arange(1 << 24))}, sys.argv[1])
        for name in os.listdir(sys.argv[1]):
            file = os.open(f"{sys.argv[1]}/{name}", os.O_RDONLY)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        dist.barrier()
        for _ in range(2):
            report = sk.load(loaded := {"w": torch.zeros_like(saved)}, sys.argv[1])
            assert report.mode == "direct" and torch.equal(loaded["w"], saved)
    """
    printed = run_program(tmp_path, source, path, broken, ranks=2).stderr
    assert "each rank reads for itself" in printed


def test_ranks_that_would_each_be_alone_are_refused(path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sk.ArgumentError, match=r"one of 2 .*init_process_group"):
        sk.save({"n": 1}, path)
    sk.save({"n": 1}, path, group=sk.ALONE)
    assert sk.read(path) == {"n": 1}


@pytest.mark.mpi
def test_under_mpirun_without_torch_distributed(tmp_path, path):
    source = """
        import os
        rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
        state = {"w": sk.Sharded(torch.tensor([rank]), (3,), (rank,))}
        sk.save(state, sys.argv[1] + "/world")

        from mpi4py import MPI
        half = MPI.COMM_WORLD.Split(rank // 2)
        sk.save({"n": sk.PerRank(rank)}, f"{sys.argv[1]}/{rank // 2}", group=half)
        sk.async_save(state, sys.argv[1] + "/at exit")
    """
    run_program(tmp_path, source, path, ranks=3, under="mpirun")
    for name in "world", "at exit":
        assert sk.read(path / name)["w"].tolist() == [0, 1, 2]
    assert [sk.read(path / name)["n"].all for name in "01"] == [{0: 0, 1: 1}, {0: 2}]


@pytest.mark.mpi
def test_a_rank_that_raises_ends_an_mpi_job(tmp_path, path):
    source = """
        import os
        sk.save({"n": 1}, sys.argv[1])
        assert os.environ["OMPI_COMM_WORLD_RANK"] == "0", "given up"
        sk.load({"n": 1}, sys.argv[1])
    """
    assert (
        "given up" in run_program(tmp_path, source, path, ranks=2, under="mpirun", status=1).stderr
    )


def test_a_restarted_job_is_not_misled_by_what_is_in_the_store(tmp_path, path):
    source = """
        import os, time
        import torch.distributed as dist
        from torch.testing._internal.distributed import fake_pg

        rank = int(os.environ["RANK"])
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        for attempt in range(2):
            dist.init_process_group("fake", rank=rank, world_size=2, store=store)
            time.sleep(0.5 * (rank == 0))
            full = sk.gather({"n": sk.PerRank(torch.tensor(attempt + rank))})
            assert rank or full["n"].all == {0: attempt, 1: attempt + 1}
            dist.destroy_process_group()
    """
    run_program(tmp_path, source, path, ranks=2)


@pytest.mark.mpi
def test_mpi_is_loaded_only_under_mpirun(tmp_path, path):
    source = """
        import os

        def has_mpi():
            return "libmpi" in open("/proc/self/maps").read()

        assert not has_mpi()
        sk.save({"step": 1}, sys.argv[1], overwrite=True)
        assert has_mpi() == ("OMPI_COMM_WORLD_SIZE" in os.environ)
    """
    run_program(tmp_path, source, path)
    run_program(tmp_path, source, path, ranks=2, under="mpirun")

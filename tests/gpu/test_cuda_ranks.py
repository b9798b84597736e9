"""Jobs whose ranks have GPUs. With too few GPUs, NCCL connects the ranks over sockets."""

import os

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, warns_on_rank_0
from ranks import Job, on_ranks
from setups import SETUPS, Trainer, llama, mesh, plain, shard
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk


def offloaded(model):
    return Trainer(shard(model, mesh(dist.get_world_size()), offload_policy=CPUOffloadPolicy()))


def reduced_in_float64(model):
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float64)
    return Trainer(shard(model, mesh(dist.get_world_size()), mp_policy=policy))


TRAINERS = SETUPS | {"offloaded": offloaded, "reduced_in_float64": reduced_in_float64}


def train_and_save(path, setup):
    trainer = TRAINERS[setup](llama(0))
    trainer.step(0)
    trainer.step(1)
    handle = sk.async_save(trainer.state, path, deferred=True)
    trainer.step(2)
    handle.result()


def go_on(path, setup, mode):
    """Returns this rank's losses, and those of a run that was never saved."""
    trainer, whole = TRAINERS[setup](llama(1)), plain(llama(0))
    sk.load(trainer.state, path, mode=mode)
    return [trainer.step(n) for n in (2, 3)], [whole.step(n) for n in range(4)][2:]


@pytest.mark.parametrize(
    ("before", "after", "mode"),
    [
        ("ddp", "fsdp2", "auto"),
        ("fsdp2", "ddp", "auto"),
        ("fsdp1", "offloaded", "exchange"),
        ("offloaded", "fsdp1_original", "rank0"),
        ("zero", "tensor_parallel", "direct"),
        ("tensor_parallel", "reduced_in_float64", "exchange"),
        ("pipeline", "zero", "exchange"),
    ],
)
def test_a_run_of_2_ranks_goes_on_with_3(jobs, path, before, after, mode):
    jobs(2).run(train_and_save, path, before)
    got, wanted = zip(*jobs(3).run(go_on, path, after, mode), strict=True)
    assert torch.tensor(got).mean(0).tolist() == pytest.approx(wanted[0], rel=1e-4)


def move_every_way(path, use_nccl):
    def spread(placement, factor, dtype=torch.float32):
        whole = (counting(2101, 1500) * factor).to("cuda", dtype)
        tensor = distribute_tensor(whole, mesh(3), [placement], src_data_rank=None)
        return {"w": tensor, "cpu": counting(5) * factor, "step": factor}

    def check(fill):
        for placement, dtype in (Shard(1), torch.float64), (Replicate(), torch.float32):
            fill(state := spread(placement, 0, dtype))
            wanted = spread(placement, 1, dtype)
            assert torch.equal(state.pop("w").to_local(), wanted.pop("w").to_local())
            assert_same(state, wanted)

    source = spread(Shard(0), 1)
    sk.save(source, path)
    for mode in "direct", "exchange", "rank0":
        check(lambda state, mode=mode: sk.load(state, path, mode=mode, use_nccl=use_nccl))
    check(lambda state: sk.reshard(state, source, use_nccl=use_nccl))
    full = sk.gather(source, use_nccl=use_nccl)
    check(lambda state: sk.scatter(state, full, use_nccl=use_nccl))


@pytest.mark.parametrize("use_nccl", [True, False])
def test_tensors_move_every_way(jobs, path, use_nccl):
    jobs(3).run(move_every_way, path, use_nccl)


@on_ranks(2)
def test_replicas_that_differ_in_one_bit_are_both_kept(path):
    def make():
        return {name: torch.zeros(5_000_003, dtype=torch.int32, device="cuda") for name in "ab"}

    (saved := make())["b"][3_333_333] = dist.get_rank()
    with warns_on_rank_0("under 'b'\\."):
        sk.save(saved, path)
    sk.load(loaded := make(), path)
    assert_same(loaded, saved)


@on_ranks(2)
def test_nccl_works_again_after_a_load_that_failed(path):
    state = {"w": torch.arange(9_000_000, device="cuda")}
    sk.save(state, path / "good")
    sk.save(state, path / "bad")
    if dist.get_rank() == 0:
        with max(path.glob("bad/*.shard"), key=lambda f: f.stat().st_size).open("r+b") as file:
            file.seek(20_000_000)
            file.write(b"wrong")
    dist.barrier(device_ids=[torch.cuda.current_device()])
    with pytest.raises(sk.CorruptError):
        sk.load(state, path / "bad", mode="exchange")
    state["w"].zero_()
    sk.load(state, path / "good", mode="exchange")
    assert torch.equal(state["w"], torch.arange(9_000_000, device="cuda"))


@on_ranks(2)
def test_nccl_is_let_go_of_after_a_load(path):
    def threads():
        """NCCL runs threads for as long as a communicator lives."""
        return len(os.listdir("/proc/self/task"))

    state = {"w": torch.arange(9_000_000, device="cuda")}
    sk.save(state, path)
    sk.load(state, path, mode="exchange")
    sk.finish_saves()
    released = threads()
    sk.load(state, path, mode="exchange")
    assert threads() <= released
    for _ in range(2):
        sk.gather({"w": sk.PerRank(state["w"])})
    assert threads() > released
    sk.finish_saves()
    assert threads() <= released


def load_without_gloo(path):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    state = {"w": torch.arange(40_000_000, device="cuda"), "cpu": counting(40_000_000)}
    sk.save(state, path)
    blank = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    sk.load(blank, path)
    assert_same(blank, state)


def test_a_job_without_a_usable_gloo_loads_in_the_default_mode(path):
    (job := Job(2, backend="nccl")).run(load_without_gloo, path)
    assert job.close() == 0

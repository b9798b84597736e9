"""Copies that differ between ranks are all kept, and never spliced."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, warns_on_rank_0
from ranks import on_ranks
from setups import mesh
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

import shardkeep as sk


def embedding(rank):
    """Ranks differ in three rows, which samples would miss."""
    table = counting(50000, 64)
    table[[7, 20011, 49001]] += rank
    return table


def declared(table):
    return DTensor.from_local(table, mesh(dist.get_world_size()), [Replicate()])


def save_and_load_own(path, wrap):
    own = embedding(dist.get_rank())
    with warns_on_rank_0("different contents under 'table'"):
        sk.save({"table": wrap(own)}, path)
    sk.load({"table": wrap(loaded := torch.zeros_like(own))}, path)
    assert_same(loaded, own)


def load_first(path, wrap, options):
    with warns_on_rank_0("'table'"):
        sk.load({"table": wrap(loaded := torch.zeros(50000, 64))}, path, **options)
    assert_same(loaded, embedding(0))


def refused(path):
    with pytest.raises(sk.MismatchError, match=r"'table'.*Sharded.*PerRank.*on_differing") as error:
        sk.load({"table": torch.zeros(50000, 64)}, path)
    assert not error.value.state_modified


def test_an_unmarked_tensor_loads_only_on_the_same_ranks(jobs, path, tmp_path):
    jobs(3).run(save_and_load_own, path, torch.Tensor.detach)
    jobs(2).run(refused, path)
    jobs(2).run(load_first, path, torch.Tensor.detach, {"on_differing": "first"})
    for call in sk.read, lambda source: sk.convert(source, tmp_path / "out", format="torch"):
        with pytest.raises(sk.MismatchError, match=r"'table'.*on_differing"):
            call(path)
    with pytest.warns(sk.CheckpointWarning, match="'table'"):
        assert_same(sk.read(path, on_differing="first")["table"], embedding(0))


def test_declared_replicas_that_have_drifted(jobs, path):
    jobs(3).run(save_and_load_own, path, declared)
    jobs(2).run(load_first, path, declared, {})


def save_statistics(path):
    model = nn.BatchNorm1d(2)
    model.running_mean += dist.get_rank() + 1
    with warns_on_rank_0("differ"):
        sk.save({"model": model, "loss": float(dist.get_rank())}, path)


def test_buffers_and_plain_values_take_the_lowest_holders(jobs, path):
    jobs(3).run(save_statistics, path)
    with pytest.warns(sk.CheckpointWarning):
        sk.load(state := {"model": nn.BatchNorm1d(2), "loss": None}, path)
    assert (state["model"].running_mean.tolist(), state["loss"]) == ([1, 1], 0)


@pytest.mark.parametrize("drifts", [False, True])
@on_ranks(4)
def test_replicas_on_a_sub_mesh_that_differ_across_the_other_axis(path, drifts):
    own = counting(4) + (dist.get_rank() if drifts else dist.get_rank() // 2)
    inner = mesh(2, 2)["inner"]
    with warns_on_rank_0("different contents"):
        sk.save({"expert": DTensor.from_local(own, inner, [Replicate()])}, path)
    sk.load({"expert": DTensor.from_local(loaded := torch.zeros(4), inner, [Replicate()])}, path)
    assert_same(loaded, own)


@on_ranks(2)
def test_ranks_with_different_schedulers_under_one_key(path):
    def make():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        kinds = torch.optim.lr_scheduler
        return (kinds.StepLR, kinds.CosineAnnealingLR)[dist.get_rank()](optimizer, 5)

    (saved := make()).last_epoch = 3
    sk.save({"rates": saved}, path)
    sk.load({"rates": (scheduler := make())}, path)
    assert scheduler.last_epoch == 3


class Preconditioner:
    def __init__(self, statistics):
        self.statistics = statistics


def save_pickled_shards(path):
    own = DTensor.from_local(counting(2) + dist.get_rank(), mesh(3), [Shard(0)])
    with warns_on_rank_0("different contents"):
        sk.save({"own": Preconditioner(own)}, path, allow_pickle=True)
    sk.load(state := {"own": None}, path, allow_pickle=True)
    assert_same(state["own"].statistics.to_local(), own.to_local())


def test_a_pickle_with_shards_in_it_loads_only_on_the_same_ranks(jobs, path):
    jobs(3).run(save_pickled_shards, path)
    with pytest.raises(sk.MismatchError, match=r"'own'.*only the same ranks") as refusal:
        sk.load({"own": None}, path, allow_pickle=True)
    assert not refusal.value.state_modified

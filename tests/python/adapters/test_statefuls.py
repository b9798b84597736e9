"""Containers, and objects with state_dict and load_state_dict, are handed all that was saved."""

import collections
import dataclasses

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, mlp, train
from ranks import on_ranks
from torch import nn

import shardkeep as sk


class Holder:
    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return self.held

    def load_state_dict(self, state):
        self.held.clear()
        self.held.update(state)


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (counting(9), counting(2)),
        (counting(2, 3), torch.zeros(0)),
        (counting(2, dtype=torch.float64) + 1e-12, counting(2)),
        (counting(2), None),
        (None, counting(2)),
        ([counting(1), counting(2), counting(3)], [counting(1)]),
        ([counting(1)], [counting(1), counting(2)]),
        ([], [counting(1)]),
        ({"a": counting(1), "b": counting(2)}, {"a": counting(1)}),
        ({"a": counting(1)}, {}),
    ],
    ids=range(10),
)
def test_an_object_is_handed_what_was_saved(path, saved, fresh):
    sk.save({"replay": Holder(seen=saved, size=1)}, path)
    sk.load({"replay": (holder := Holder(seen=fresh, size=0))}, path)
    assert_same(holder.held, {"seen": saved, "size": 1})


@dataclasses.dataclass
class Box:
    held: object


class Attributed(dict):
    pass


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        (collections.defaultdict(list, a=[counting(1)]), collections.defaultdict(list)),
        (Box(counting(1, dtype=torch.float64)), Box(counting(1))),
        (Box(counting(5)), Box(counting(0))),
        ({"z": 1, "a": 2}, {"a": 0, "z": 0}),
        ({"b": 1}, {"a": 0}),
        ([counting(2), counting(2) + 1], [torch.zeros(2)] * 2),
    ],
    ids=range(6),
)
def test_a_container_keeps_its_type_and_order(path, saved, fresh):
    sk.save({"replay": Holder(seen=saved)}, path)
    sk.load({"replay": (holder := Holder(seen=fresh))}, path)
    assert repr(holder.held["seen"]) == repr(saved)


def test_the_attributes_of_a_dict(path):
    saved, fresh = Attributed(a=1), Attributed(a=0)
    saved.count, fresh.count = 7, 0
    sk.save({"seen": saved}, path)
    sk.load({"seen": fresh}, path)
    assert (fresh, fresh.count) == ({"a": 1}, 7)


def test_an_object_may_clear_its_small_tensors_before_it_reads_the_saved_ones(path):
    class Adding(Holder):
        def load_state_dict(self, state):
            self.held["sum"].zero_().add_(state["sum"])

    sk.save({"total": Adding(sum=counting(2))}, path)
    sk.load({"total": (total := Adding(sum=torch.ones(2)))}, path)
    assert_same(total.held["sum"], counting(2))


def test_a_state_dict_that_an_object_holds_keeps_its_versions(path):
    sk.save({"best": Holder(weights=(saved := nn.BatchNorm1d(2).state_dict()))}, path)
    sk.load({"best": (best := Holder(weights=None))}, path)
    assert best.held["weights"]._metadata == saved._metadata


class Wrapping:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


@pytest.mark.parametrize("format", ["native", "dcp"])
def test_an_optimizer_within_an_object_keeps_its_moments_and_its_rate(path, format):
    def make():
        optimizer = torch.optim.Adam((model := mlp()).parameters())
        rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
        return model, optimizer, {"optim": Wrapping(optimizer), "rates": rates}

    (model, theirs, saved), (_, ours, state) = make(), make()
    train(model, theirs)
    theirs.param_groups[0]["lr"] = 0.25
    sk.save(saved, path) if format == "native" else sk.export(saved, path, format=format)
    sk.load(state, path)
    assert_same(ours.state_dict(), theirs.state_dict())


@on_ranks(3)
def test_the_same_ranks_get_their_own_keys_back(path):
    rank = dist.get_rank()
    own = {"queue": [counting(1) + i for i in range(rank)], "files": {f"shard{rank}": 5}}
    sk.save({"held": Holder(**own), "plain": own}, path)
    for length in 0, 1:
        fresh = {"queue": [torch.zeros(1)] * min(length, rank), "files": {}}
        sk.load({"held": (holder := Holder(**fresh))}, path)
        assert_same(holder.held, own)
    sk.load(state := {"plain": {"queue": [], "files": {}}}, path)
    assert_same(state["plain"], own)


def test_a_dict_of_plain_values_takes_all_that_was_saved_there(path):
    sk.save({"seen": {"a": 1, "b": 2}, "w": counting(2)}, path)
    sk.load(state := {"seen": {"a": 0}}, path)
    assert state == {"seen": {"a": 1, "b": 2}}


def test_a_dotted_key_stays_where_it_was_saved(path):
    sk.save({"log": (saved := {"val": {"n": 1}, "val.loss": 2.5, "val.n": 7})}, path)
    sk.load(state := {"log": {"val": {"n": 0}}}, path)
    assert state["log"] == saved


@on_ranks(2)
def test_plain_values_that_only_another_ranks_state_has_already(path):
    sk.save({"seen": {"a": 1, "b": 2}, "held": Holder(a=1, b=2)}, path)
    fresh = {"a": 0} | ({"b": 0} if dist.get_rank() else {})
    sk.load(state := {"seen": dict(fresh), "held": Holder(**fresh)}, path)
    assert state["seen"] == state["held"].held == {"a": 1, "b": 2}


def test_a_state_that_is_one_empty_object(path):
    sk.save(Holder(n=1, w=counting(2)), path)
    sk.load(holder := Holder(), path)
    assert_same(holder.held, {"n": 1, "w": counting(2)})


def test_half_a_state_dict_is_refused(path):
    def layers(count):
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count))).state_dict()

    sk.save({"model": layers(4)}, path)
    for template in layers(2), dict(layers(2)):
        with pytest.raises(sk.MismatchError, match=r"model\.2\.weight") as refusal:
            sk.load({"model": template}, path)
        assert not refusal.value.state_modified
        assert len(sk.load({"model": template}, path, strict=False).unexpected) == 4


class Summing(Holder):
    def load_state_dict(self, state):
        total = torch.tensor(state["n"])
        dist.all_reduce(total)
        self.total = total.item()


@on_ranks(2)
def test_objects_are_restored_in_one_order_on_every_rank(path):
    state = {"a": Summing(n=1), "b": Summing(n=100)}
    if dist.get_rank() == 1:
        state = dict(reversed(state.items()))
    sk.save(state, path)
    sk.load(state, path)
    assert (state["a"].total, state["b"].total) == (2, 200)


@on_ranks(2)
def test_one_ranks_failure_does_not_leave_the_others_in_a_later_collective(path):
    class Waiting(Summing):
        def state_dict(self):
            dist.barrier()
            return self.held

    is_culprit = dist.get_rank() == 1
    with pytest.raises(sk.ArgumentError, match=r"'a.*cannot be saved"):
        sk.save({"a": Holder(n=object() if is_culprit else 1), "b": Waiting(n=1)}, path)
    sk.save(state := {"a": Holder(n=1), "b": Waiting(n=1)}, path)
    if is_culprit:
        state["a"].load_state_dict = lambda given: given["absent"]
    with pytest.raises(sk.Error, match="'a': KeyError"):
        sk.load(state, path)


def test_a_pickled_value_is_refused_before_anything_changes(path):
    sk.save({"model": mlp(0), "z": Holder(kind=len)}, path, allow_pickle=True)
    with pytest.raises(sk.ArgumentError, match=r"'z\.kind'.*allow_pickle") as refusal:
        sk.load({"model": (model := mlp(1)), "z": Holder(kind=None)}, path)
    assert not refusal.value.state_modified
    assert_same(model.state_dict(), mlp(1).state_dict())


def test_on_load_start_supplies_state(path):
    class Supplying(sk.Callbacks):
        def on_load_start(self):
            return {"model.0.bias": torch.full((6,), 7.0), "epoch": 9}

    with sk.Checkpointer(path) as run:
        run.save({"model": mlp(0), "epoch": 1}, 1)
    with sk.Checkpointer(path, callbacks=Supplying()) as run:
        run.resume(state := {"model": mlp(1), "epoch": 0})
    assert (state["epoch"], state["model"][0].bias.tolist()) == (9, [7] * 6)
    assert_same(state["model"][0].weight, mlp(0)[0].weight)

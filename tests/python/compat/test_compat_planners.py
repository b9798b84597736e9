"""Subclasses of the default planners do what they do under DCP."""

import dataclasses
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from both import Holder, module, on_both
from checks import assert_same, counting, mlp, train
from ranks import on_ranks
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import shardkeep as sk
import shardkeep.compat as dcp


class SaveUnderOld(stock.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        kept = {key: value for key, value in state_dict.items() if key != "secret"}
        super().set_up_planner({"old": kept}, storage_meta, is_coordinator)


class LoadFromOld(stock.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        super().set_up_planner({"old": state_dict}, metadata, is_coordinator)


class LoadFlatFromOld(stock.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        super().set_up_planner(state_dict, metadata, is_coordinator)
        self.state_dict = {f"old.{key}": value for key, value in self.state_dict.items()}
        self.mappings = {f"old.{key}": path for key, path in self.mappings.items()}

    def create_local_plan(self):
        return stock.default_planner.create_default_local_load_plan(self.state_dict, self.metadata)


class PlanFromOld(stock.DefaultLoadPlanner):
    def create_local_plan(self):
        saved = self.metadata.state_dict_metadata
        self.metadata = stock.Metadata({key.removeprefix("old."): saved[key] for key in saved})
        return super().create_local_plan()

    def finish_plan(self, plan):
        for number, item in enumerate(plan.items):
            index = type(item.storage_index)(
                f"old.{item.storage_index.fqn}", item.storage_index.offset
            )
            plan.items[number] = dataclasses.replace(item, storage_index=index)
        return plan


def trainer(seed):
    model = mlp(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5 / (1 + seed))
    train(model, optimizer)
    return {"net": model, "optim": optimizer.state_dict(), "own": Holder(n=seed), "step": seed}


def plain(state):
    return state | {"net": state["net"].state_dict(), "own": state["own"].held}


@on_both
@pytest.mark.parametrize("planner", [LoadFromOld, LoadFlatFromOld, PlanFromOld])
def test_planners_rename_and_filter(package, path, planner):
    dcp = module(package)
    dcp.save(trainer(0) | {"secret": 1}, checkpoint_id=path, planner=SaveUnderOld())
    assert sk.read(path).keys() == {"old"}
    assert sk.read(path)["old"].keys() == {"net", "optim", "own", "step"}
    dcp.load(state := trainer(1), checkpoint_id=path, planner=planner())
    assert_same(plain(state), plain(trainer(0)))
    assert state["own"].loads == 1
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load({"secret": 0}, checkpoint_id=path, planner=planner())


class SaveHalves(stock.DefaultSavePlanner):
    def create_local_plan(self):
        plan = super().create_local_plan()
        for item in plan.items:
            if item.type != WriteItemType.BYTE_IO:
                item.tensor_data.properties.dtype = torch.bfloat16
        return plan

    def transform_object(self, write_item, value):
        if write_item.type != WriteItemType.BYTE_IO:
            return (value / 2).bfloat16()
        return super().transform_object(write_item, value // 2 if type(value) is int else value)


class LoadDoubles(stock.DefaultLoadPlanner):
    def resolve_tensor(self, read_item):
        return torch.empty(read_item.lengths, dtype=torch.float64)

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(2 * tensor)

    def load_bytes(self, read_item, value):
        super().load_bytes(read_item, value)
        self.original_state_dict[read_item.dest_index.fqn] *= 2


@on_both
@on_ranks(3)
def test_planners_transform_shards_and_values(package, path):
    dcp, mesh = module(package), init_device_mesh("cpu", (3,))

    def state_of(whole, first, second, n):
        return {
            "cut": distribute_tensor(whole.clone(), mesh, [first]),
            "few": distribute_tensor(whole[:2].clone(), mesh, [second]),
            "plain": whole.clone(),
            "n": n,
        }

    whole = counting(5, 4)
    state = state_of(whole, Shard(0), Replicate(), 8)
    dcp.async_save(state, checkpoint_id=path, planner=SaveHalves()).result()
    halves = (whole / 2).bfloat16()
    assert_same(sk.read(path), {"cut": halves, "few": halves[:2], "plain": halves, "n": 4})
    state = state_of(torch.zeros(5, 4), Shard(1), Shard(0), 0)
    dcp.load(state, checkpoint_id=path, planner=LoadDoubles())
    got = [state["cut"].full_tensor(), state["few"].full_tensor(), state["plain"], state["n"]]
    assert_same(got, [whole, whole[:2], whole, 8])


@on_both
def test_a_planner_with_cached_plans_saves_each_time(package, path):
    class Cached(SaveUnderOld):
        pass

    Cached.__name__ += package
    planner = Cached(enable_plan_caching=True)
    for step in range(3):
        module(package).save({"w": counting(2) + step}, checkpoint_id=path, planner=planner)
        assert_same(sk.read(path), {"old": {"w": counting(2) + step}})


class SaveThroughOneBuffer(stock.DefaultSavePlanner):
    buffer = torch.zeros(3)

    def resolve_data(self, write_item):
        data = super().resolve_data(write_item)
        return self.buffer[: len(data)].copy_(data)


class LoadThroughOneBuffer(stock.DefaultLoadPlanner):
    buffer = torch.zeros(3)

    def resolve_tensor(self, read_item):
        return self.buffer[: read_item.lengths[0]]

    def commit_tensor(self, read_item, tensor):
        super().resolve_tensor(read_item).copy_(tensor)


@on_both
def test_planners_may_reuse_a_buffer(package, path):
    dcp, saved = module(package), {"a": counting(2), "b": counting(3) + 5}
    dcp.save(saved, checkpoint_id=path, planner=SaveThroughOneBuffer())
    state = {"a": torch.zeros(2), "b": torch.zeros(3)}
    dcp.load(state, checkpoint_id=path, planner=LoadThroughOneBuffer())
    assert_same(state, saved)


class Counting(stock.DefaultLoadPlanner):
    commits = 0

    def commit_tensor(self, read_item, tensor):
        self.commits += 1


def test_a_planner_fills_meta_tensors_and_leaves_the_unsaved_ones(path):
    dcp.save({"inner": {"w": counting(2)}}, checkpoint_id=path)
    meta = torch.empty(2, device="meta")
    state = {"inner": {"w": meta, "absent": meta}}
    dcp.load(state, checkpoint_id=path, planner=Counting(allow_partial_load=True))
    assert_same(state["inner"]["w"], counting(2))
    assert state["inner"]["absent"] is meta


@on_ranks(3)
def test_a_planner_meets_objects_that_were_saved_without_one(path):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    dcp.save({"net": model, "optim": optimizer}, checkpoint_id=path)
    other, planner = (
        torch.nn.parallel.DistributedDataParallel(mlp(1)),
        Counting(allow_partial_load=True),
    )
    dcp.load({"net": other}, checkpoint_id=path, planner=planner)
    assert planner.commits == 4
    assert_same(other.state_dict(), model.state_dict())
    with pytest.raises(sk.UnsupportedError, match="'optim' was saved by parameter name"):
        dcp.load({"optim": optimizer}, checkpoint_id=path, planner=planner)

    # The other way round, the planner has saved DDP's prefix and the optimizer's positions.
    train(model, optimizer)
    finishing = type("Own", (dcp.DefaultSavePlanner,), {"finish_plan": lambda self, plan: plan})
    dcp.save({"net": model, "optim": optimizer}, checkpoint_id=path, planner=finishing())
    fresh = torch.optim.SGD(other.parameters(), lr=9)
    dcp.load({"net": other, "optim": fresh}, checkpoint_id=path)
    assert_same(
        [other.state_dict(), fresh.state_dict()], [model.state_dict(), optimizer.state_dict()]
    )

    sums = DTensor.from_local(
        torch.ones(2), init_device_mesh("cpu", (dist.get_world_size(),)), [Partial()]
    )
    with pytest.raises(sk.UnsupportedError, match="Partial"):
        dcp.save({"sums": sums}, checkpoint_id=path, planner=SaveUnderOld())


class AddsData(stock.DefaultSavePlanner):
    def create_local_plan(self):
        return dataclasses.replace(super().create_local_plan(), planner_data="more")


class Scrambles(stock.DefaultSavePlanner):
    def resolve_data(self, write_item):
        return io.BytesIO(super().resolve_data(write_item).getvalue()[::-1])


@pytest.mark.parametrize(
    ("planner", "method"), [(AddsData, "create_local_plan"), (Scrambles, "resolve_data")]
)
def test_a_result_that_a_checkpoint_cannot_hold_is_refused(path, planner, method):
    with pytest.raises(sk.UnsupportedError, match=f"`planner`.*`{method}`"):
        dcp.save({"n": 1}, checkpoint_id=path, planner=planner())
    assert not path.exists()

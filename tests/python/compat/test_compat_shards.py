"""Each kind of sharded tensor that DCP takes, saved in one layout and loaded in another."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from both import OURS, QUIET, Holder, module, on_both
from checks import assert_same, counting, mlp, train
from ranks import on_ranks
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, zeros
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk


@on_both
@on_ranks(4)
def test_dtensors_change_their_mesh_and_placements(package, path):
    dcp = module(package)
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    kinds = [Shard(0), Replicate()]
    layouts = [(line, [kind]) for kind in kinds]
    layouts += [(square, list(pair)) for pair in itertools.product(kinds, kinds)]
    # Even shards, uneven shards, and empty shards.
    cases = list(itertools.product([(4, 2), (7, 2), (1,)], layouts, layouts))
    saved = {str(n): distribute_tensor(counting(*c[0]) + n, *c[1]) for n, c in enumerate(cases)}
    state = {
        str(n): zeros(c[0], device_mesh=c[2][0], placements=c[2][1]) for n, c in enumerate(cases)
    }
    dcp.save(saved, checkpoint_id=path)
    dcp.load(state, checkpoint_id=path)
    for n, (shape, _, layout) in enumerate(cases):
        wanted = distribute_tensor(counting(*shape) + n, *layout, src_data_rank=None)
        assert state[str(n)].to_local().flatten().tolist() == wanted.to_local().flatten().tolist()

    key = str(cases.index(((7, 2), layouts[0], layouts[0])))
    chunks = dcp.FileSystemReader(path).read_metadata().state_dict_metadata[key].chunks
    assert sorted((c.offsets[0], c.sizes[0]) for c in chunks) == [(0, 2), (2, 2), (4, 2), (6, 1)]
    dcp.load(whole := {key: torch.zeros(7, 2)}, checkpoint_id=path)
    assert_same(whole[key], counting(7, 2) + int(key))


@on_both
@on_ranks(3)
def test_a_dtensor_on_some_of_the_ranks(package, path):
    dcp, mesh = module(package), DeviceMesh("cpu", [0, 2])
    saved, state = (
        {
            "cut": zeros(6, device_mesh=mesh, placements=[Shard(0)]),
            "same": zeros(6, device_mesh=mesh),
        }
        for _ in range(2)
    )
    saved["cut"].to_local().add_(1 + dist.get_rank())
    saved["same"].to_local().add_(5)
    dcp.save(saved, checkpoint_id=path)
    dcp.load(state, checkpoint_id=path)
    assert_same(
        [own.to_local() for own in state.values()], [own.to_local() for own in saved.values()]
    )


@on_both
@on_ranks(3)
def test_meta_tensors_in_a_dict_get_memory(package, path):
    def parallel(model):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(model, init_device_mesh("cpu", (3,)), plan)

    dcp = module(package)
    dcp.save(
        {"net": parallel(mlp(width=7)).state_dict(), "list": [counting(2)]}, checkpoint_id=path
    )
    model = parallel(mlp(1, width=7).to("meta"))
    weights = model.state_dict()
    dcp.load(state := {"net": weights, "list": [torch.empty(2, device="meta")]}, checkpoint_id=path)
    model.load_state_dict(weights, assign=True)
    wholes = {key: value.full_tensor() for key, value in model.state_dict().items()}
    assert_same([wholes, state["list"]], [mlp(width=7).state_dict(), [counting(2)]])


def sharded(whole, dim, ranks):
    """A ShardedTensor with one chunk of `whole` for each entry of `ranks`, or `whole` for none."""
    if not ranks:
        return whole
    spec = ChunkShardingSpec(dim, [f"rank:{rank}/cpu" for rank in ranks])
    tensor = sharded_tensor.zeros(spec, whole.shape)
    for shard in tensor.local_shards():
        box = shard.metadata
        shard.tensor.copy_(whole.narrow(dim, box.shard_offsets[dim], box.shard_sizes[dim]))
    return tensor


def locals_of(tensor):
    return [tensor] if type(tensor) is torch.Tensor else [s.tensor for s in tensor.local_shards()]


class Passive(stock.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        pass


@on_both
@on_ranks(3)
def test_sharded_tensors_change_their_specs(package, path):
    dcp = module(package)
    specs = [(0, [0, 1, 2]), (1, [2, 1, 0]), (0, [0, 1, 1, 2, 0]), (0, [1]), (0, [])]
    cases = dict(enumerate(itertools.product(specs, specs)))
    saved = {str(n): sharded(counting(10, 6) + n, *first) for n, (first, _) in cases.items()}
    dcp.save(saved, checkpoint_id=path)
    for planner in None, Passive():
        state = {str(n): sharded(torch.zeros(10, 6), *second) for n, (_, second) in cases.items()}
        dcp.load(state, checkpoint_id=path, planner=planner)
        for n, (_, second) in cases.items():
            assert_same(locals_of(state[str(n)]), locals_of(sharded(counting(10, 6) + n, *second)))


class Rows(torch.Tensor):
    """A subclass that tells DCP which of the nine rows of a tensor it has."""

    @staticmethod
    def __new__(cls, local, first):
        own = torch.Tensor._make_wrapper_subclass(cls, (9,), dtype=local.dtype)
        own.local = local
        own.box = stock.ChunkStorageMetadata(torch.Size([first]), local.shape)
        return own

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)

    def __create_chunk_list__(self):
        return [self.box]

    def __create_write_items__(self, fqn, _):
        data = TensorWriteData(self.box, TensorProperties(self.dtype), self.shape)
        index = MetadataIndex(fqn, self.box.offsets)
        return [stock.WriteItem(index, WriteItemType.SHARD, tensor_data=data)]

    def __get_tensor_shard__(self, index):
        return self.local


def labelled(local, first):
    """A plain tensor with the attributes of DCP's CheckpointableTensor."""
    local.global_shape, local.global_offsets = (9,), ((first,),)
    local.local_offsets, local.local_sizes = ((0,),), (tuple(local.shape),)
    return local


@on_both
@pytest.mark.parametrize("kind", ["Rows", "labelled"] if hasattr(stock, "protocol") else ["Rows"])
@on_ranks(3)
def test_tensors_that_describe_their_own_shards(package, path, kind):
    dcp, make, rank = module(package), globals()[kind], dist.get_rank()
    first, stop = [0, 1, 6, 9][rank : rank + 2]
    dcp.save(saved := {"inner": {"w": make(counting(9)[first:stop], first)}}, checkpoint_id=path)
    assert isinstance(saved["inner"]["w"], torch.Tensor)
    assert_same(sk.read(path), {"inner": {"w": counting(9)}})
    first, stop = [0, 4, 7, 9][rank : rank + 2]
    own = make(local := torch.zeros(stop - first), first)
    dcp.load(state := {"inner": {"w": own}}, checkpoint_id=path)
    assert state["inner"]["w"] is own
    assert_same(local, counting(9)[first:stop])


@on_both
@on_ranks(3)
def test_objects_run_collectives_whatever_the_order_of_their_keys(package, path):
    class Summing(Holder):
        def load_state_dict(self, state):
            dist.all_reduce(state["w"])
            super().load_state_dict(state)

    dcp = module(package)
    state = {key: Summing(w=torch.full((2,), float(n))) for n, key in enumerate("ab", 1)}
    state = dict(reversed(state.items())) if dist.get_rank() == 1 else state
    dcp.save(state, checkpoint_id=path)
    dcp.load(state, checkpoint_id=path)
    assert [state[key].held["w"].tolist() for key in "ab"] == [[3, 3], [6, 6]]


def fsdp1(seed):
    model = FSDP(mlp(seed), device_id=torch.device("cpu"))
    FSDP.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    return model, torch.optim.Adam(model.parameters(), lr=0.5 / (1 + seed))


def save_fsdp1(package, path):
    model, optimizer = fsdp1(0)
    train(model, optimizer)
    state = {"net": model.state_dict(), "optim": FSDP.optim_state_dict(model, optimizer)}
    module(package).save_state_dict(state, module(package).FileSystemWriter(path))
    train(model, optimizer)
    return model(counting(1, 5)).tolist()


def resume_fsdp1(package, path):
    dcp, (model, optimizer) = module(package), fsdp1(1)
    dcp.load_state_dict(state := {"net": model.state_dict()}, dcp.FileSystemReader(path))
    model.load_state_dict(state["net"])
    moments = dcp.load_sharded_optimizer_state_dict(
        state["net"], "optim", stock.FileSystemReader(path)
    )
    optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, moments["optim"]))
    train(model, optimizer)
    return model(counting(1, 5)).tolist()


@on_both
def test_an_fsdp1_optimizer_loads_before_its_first_step(jobs, package, path):
    wanted = jobs(4).run(save_fsdp1, package, path)[0]
    assert jobs(3).run(resume_fsdp1, package, path)[0][0] == pytest.approx(wanted[0], rel=1e-4)


@on_both
@on_ranks(3)
def test_objects_with_patched_state_dicts_resume(package, path):
    dcp, tools = module(package), module(package, "state_dict")

    def trainer(seed):
        model = torch.nn.parallel.DistributedDataParallel(mlp(seed))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.5 / (1 + seed))
        tools._patch_model_state_dict(model)
        tools._patch_optimizer_state_dict(model, optimizers=optimizer)
        return {"net": model, "optim": optimizer}

    train(*(first := trainer(0)).values())
    dcp.save(first, checkpoint_id=path)
    dcp.load(second := trainer(1), checkpoint_id=path)
    for state in first, second:
        train(*state.values())
    assert_same(second["net"].state_dict(), first["net"].state_dict())


@QUIET
@on_ranks(3)
def test_a_wrapped_module_loads_what_dcp_saved_of_it(path):
    stock.save({"net": torch.nn.parallel.DistributedDataParallel(mlp())}, checkpoint_id=path)
    model = torch.nn.parallel.DistributedDataParallel(mlp(1))
    module(OURS).load({"net": model}, checkpoint_id=path)
    assert_same(model.module.state_dict(), mlp().state_dict())


def parallel_trainer(style, seed):
    model = mlp(seed, width=8)
    # DCP fails if FSDP1 leaves a rank without a shard, so each layer has four rows or more.
    model[2] = torch.nn.Linear(8, 4)
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan, cpu = {"0": ColwiseParallel(), "2": RowwiseParallel()}, torch.device("cpu")
    hybrid = ShardingStrategy.HYBRID_SHARD
    model = {
        "plain": lambda: model,
        "compiled ddp": lambda: torch.compile(torch.nn.parallel.DistributedDataParallel(model)),
        "fsdp1": lambda: FSDP(model, device_id=cpu, use_orig_params=True),
        "hsdp1": lambda: FSDP(model, device_id=cpu, device_mesh=square, sharding_strategy=hybrid),
        "fsdp2": lambda: fully_shard(model, mesh=line),
        "hsdp2": lambda: fully_shard(model, mesh=square),
        "tp": lambda: parallelize_module(model, line, plan),
        "fsdp2 and tp": lambda: fully_shard(
            parallelize_module(model, square["tp"], plan), mesh=square["dp"]
        ),
    }[style]()
    return model, torch.optim.Adam(model.parameters(), lr=0.5 / (1 + seed))


@on_both
@on_ranks(4)
def test_a_state_is_handed_on_through_each_kind_of_parallelism(package, path):
    dcp, tools = module(package), module(package, "state_dict")

    def state_of(model, optimizer):
        return dict(zip(["net", "optim"], tools.get_state_dict(model, optimizer), strict=True))

    train(*(first := parallel_trainer("plain", 0)))
    dcp.save(state_of(*first), checkpoint_id=path)
    styles = ["fsdp1", "fsdp2 and tp", "tp", "hsdp1", "fsdp2", "compiled ddp", "hsdp2", "plain"]
    for style in styles:
        trainer = parallel_trainer(style, 1)
        dcp.load(state := state_of(*trainer), checkpoint_id=path)
        tools.set_state_dict(
            *trainer, model_state_dict=state["net"], optim_state_dict=state["optim"]
        )
        dcp.save(state_of(*trainer), checkpoint_id=path)
    assert_same(state_of(*trainer), state_of(*first))

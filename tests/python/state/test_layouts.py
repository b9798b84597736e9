"""Distributed tensors and per-rank state. Local values are compared with a known count."""

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, mlp, train, warns_on_rank_0
from ranks import on_ranks
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep as sk

MODES = ("direct", "exchange", "rank0")


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def spread(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def from_local(values, mesh, shape, *placements):
    local, stride = torch.tensor(values, dtype=torch.float32), torch.empty(shape).stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def load_rows(path, shape):
    for mode in MODES:
        state = {"w": spread(torch.zeros(shape), line(), Shard(0))}
        assert sk.load(state, path, mode=mode).mode == mode
        assert_same(state["w"].to_local(), spread(counting(*shape), line(), Shard(0)).to_local())


def save_on_grid(path, shape, placements, ranks):
    mesh = DeviceMesh("cpu", torch.tensor(ranks))
    sk.save({"w": spread(counting(*shape), mesh, *placements)}, path)


@pytest.mark.parametrize(
    ("shape", "placements", "ranks"),
    [
        ((6, 2), [Shard(0)], [0, 1, 2, 3]),
        ((2, 5), [Shard(0), Shard(0)], [[0, 1], [2, 3]]),
        ((5, 7), [Shard(1), Shard(0)], [[0, 2], [1, 3]]),
        ((5, 7), [Replicate(), Shard(1)], [[0, 1], [2, 3]]),
        ((5, 3), [Shard(0)], [1, 3]),
    ],
)
def test_uneven_empty_and_permuted_shards(jobs, path, shape, placements, ranks):
    jobs(4).run(save_on_grid, path, shape, placements, ranks)
    assert_same(sk.read(path), {"w": counting(*shape)})
    jobs(3).run(load_rows, path, shape)


@on_ranks(4)
def test_tensor_parallel_then_fsdp_gives_rows_in_order(path):
    row = [0, 2, 1, 3][dist.get_rank()]
    placements = _StridedShard(0, split_factor=2), Shard(0)
    sk.save({"w": from_local([row], init_device_mesh("cpu", (2, 2)), (4,), *placements)}, path)
    assert sk.read(path)["w"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("rows", [5, 9, 101])
@on_ranks(4)
def test_fsdp2_over_tensor_parallel_with_rows_that_neither_shares_evenly(path, rows):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def make(weight):
        model = torch.nn.Embedding.from_pretrained(weight, freeze=False)
        return fully_shard(
            parallelize_module(model, grid["tensor"], RowwiseParallel()), mesh=grid["data"]
        )

    sk.save(saved := make(counting(rows, 2)), path)
    assert_same(sk.read(path)["weight"], counting(rows, 2))
    sk.load(model := make(torch.zeros(rows, 2)), path)
    assert_same(model.weight.to_local(), saved.weight.to_local())


@on_ranks(2)
def test_a_strided_shard_in_several_pieces(path):
    mesh = line()
    rows = spread(counting(8), mesh, Shard(0))
    strided = from_local([0] * 4, mesh, (8,), _StridedShard(0, split_factor=2))
    sk.save({"w": rows, "rows": rows}, path)
    sk.load({"rows": rows, "w": strided}, path)
    assert strided.to_local().tolist() == [[0, 1, 4, 5], [2, 3, 6, 7]][dist.get_rank()]
    sk.save({"rows": rows, "w": strided}, path, overwrite=True)
    assert_same(sk.read(path)["w"], counting(8))


@on_ranks(2)
def test_a_pending_sum_is_refused_by_key(path):
    with pytest.raises(sk.ArgumentError, match=r"'grads\.w'.*Partial"):
        sk.save({"grads": {"w": from_local([1 + dist.get_rank()], line(), (1,), Partial())}}, path)


@on_ranks(4)
def test_sub_meshes(path):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "tp"))
    stage = grid["stage"].get_local_rank()

    def make(scale):
        parts = {"same": 1, f"stage{stage}": 2 + stage, "own": 4 + stage}
        return {k: spread(counting(5) * n * scale, grid["tp"], Shard(0)) for k, n in parts.items()}

    with warns_on_rank_0("'own'"):
        assert sk.save(make(1), path).differing == ["own"]
    sk.load(state := make(0), path)
    for key, tensor in make(1).items():
        assert_same(state[key].to_local(), tensor.to_local(), key)


@on_ranks(4)
def test_a_group_that_is_part_of_the_job(path):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))
    group, own = grid["shard"].get_group(), path / str(grid["copy"].get_local_rank())
    state = {
        "hybrid": spread(counting(5, 2), grid, Replicate(), Shard(0)),
        "inner": spread(counting(5, 2), grid["shard"], Shard(1)),
    }
    sk.save(state, own, group=group)
    assert_same(sk.read(own), dict.fromkeys(state, counting(5, 2)))
    full = sk.gather(state, group=group)
    assert (full is None) == (group.rank() == 1)

    alone = {"inner": spread(torch.zeros(5, 2), grid, Shard(0), Shard(0))}
    sk.load(alone, own, group=sk.ALONE)
    assert_same(alone["inner"].full_tensor(), counting(5, 2))
    with pytest.raises(sk.ArgumentError, match="'inner'"):
        sk.save(alone, own / str(dist.get_rank()), group=sk.ALONE)


@on_ranks(2)
def test_explicit_shards(path):
    rank = dist.get_rank()
    sk.save({"w": sk.Sharded(counting(4, 2)[2 * rank :][:2], (4, 2), (2 * rank, 0))}, path)
    state = {
        "fused": sk.Sharded.ranges(
            torch.zeros(2, 2), (4, 2), 0, [(rank, rank + 1), (rank + 2, rank + 3)]
        ),
        "flat": sk.Sharded.flat(torch.full((5,), -1.0), (4, 2), 5 * rank),
        "column": sk.Sharded.flat(torch.zeros(2), (4, 2), 2 * rank, within=((0, 1), (4, 1))),
    }
    for key, part in state.items():
        sk.load({key: part}, path, rename={"w": key})
    assert state["fused"].local[:, 0].tolist() == [[0, 4], [2, 6]][rank]
    assert state["flat"].local.tolist() == [[0, 1, 2, 3, 4], [5, 6, 7, -1, -1]][rank]
    assert state["column"].local.tolist() == [[1, 3], [5, 7]][rank]


@pytest.mark.parametrize("holders", [(0, 1, 2), (2, 0), (1, 0, 1, 2)])
@on_ranks(3)
def test_a_sharded_tensor(path, holders):
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in holders])
    tensor = sharded_tensor.zeros(spec, 7, 2)
    sk.scatter({"w": tensor}, {"w": counting(7, 2)})
    for shard in tensor.local_shards():
        rows = counting(7, 2)[shard.metadata.shard_offsets[0] :][: len(shard.tensor)]
        assert_same(shard.tensor, rows)
    sk.save({"w": tensor}, path)
    assert_same(sk.read(path), {"w": counting(7, 2)})


@on_ranks(2)
def test_false_replicas_and_stages_with_equal_names_each_get_their_own(path):
    rank = dist.get_rank()
    with warns_on_rank_0("'stage.0.weight'"):
        sk.save({"stage": mlp(rank), "names": {"a", "b", "c", "d"}}, path)
    sk.load({"stage": (model := mlp(9))}, path)
    assert_same(model.state_dict(), mlp(rank).state_dict())
    with pytest.raises(sk.ArgumentError, match=r"'stage\.0\.weight'"):
        sk.save({"stage": model}, path, overwrite=True, fail_on_differing=True)


def save_own(path):
    torch.manual_seed(dist.get_rank())
    sk.save({"cursor": sk.PerRank({"at": 10 + dist.get_rank()}), "rng": sk.RngState()}, path)
    return torch.rand(()).item()


def load_own(path):
    with pytest.raises(sk.MismatchError, match=r"'cursor'.*on_resize"):
        sk.load({"cursor": sk.PerRank(None)}, path)
    torch.manual_seed(100 + dist.get_rank())
    state = {"cursor": sk.PerRank("mine", on_resize="all"), "rng": sk.RngState()}
    with warns_on_rank_0("'rng'"):
        sk.load(state, path)
    return state["cursor"].value, state["cursor"].all, torch.rand(()).item()


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4)])
def test_per_rank_state_on_another_world_size(jobs, path, before, after):
    draws = jobs(before).run(save_own, path)
    for rank, (value, values, draw) in enumerate(jobs(after).run(load_own, path)):
        assert (value, values) == ("mine", {r: {"at": 10 + r} for r in range(before)})
        own_seed = torch.rand((), generator=torch.Generator().manual_seed(100 + rank)).item()
        assert draw == (draws[rank] if rank < before else own_seed)


@on_ranks(4)
def test_per_rank_state_by_a_key_and_through_rank_0(path):
    rank = dist.get_rank()
    sk.save({"cursor": sk.PerRank(10 * (rank // 2), key=rank // 2)}, path)
    sk.load(state := {"cursor": sk.PerRank(None, key=rank % 2)}, path)
    assert state["cursor"].value == 10 * (rank % 2)
    sk.scatter(again := {"n": sk.PerRank(None)}, sk.gather({"n": sk.PerRank({rank})}))
    assert again["n"].value == {rank}


@on_ranks(3)
def test_factored_optimizer_state_is_sharded_too(path):
    whole, model = mlp(0), fully_shard(mlp(1), mesh=line())
    saved, optimizer = (torch.optim.Adafactor(m.parameters()) for m in (whole, model))
    train(whole, saved)
    sk.save({"model": whole, "optim": saved}, path)
    sk.load(state := {"model": model, "optim": optimizer}, path)
    assert optimizer.state[model[0].weight]["row_var"].to_local().shape == (2, 1)
    if (full := sk.gather(state)) is not None:
        assert_same(full, sk.read(path))


@on_ranks(2)
def test_separate_tensors_are_saved_and_loaded_as_parts_of_one(path):
    def layers(whole, numbers):
        return [sk.Sharded(whole[n : n + 1].clone(), whole.shape, (n, 0, 0)) for n in numbers]

    whole, rank = counting(5, 3, 2), dist.get_rank()
    sk.async_save({"w": sk.Sharded.join(layers(whole, range(rank, 5, 2)))}, path).result()
    assert torch.equal(sk.read(path)["w"], whole)
    wanted = [4, rank, 4]
    for mode in "direct", "exchange":
        parts = layers(whole * 0, wanted)
        versions = [part.local._version for part in parts]
        sk.load({"w": sk.Sharded.join(parts)}, path, mode=mode)
        assert torch.equal(torch.cat([part.local for part in parts]), whole[wanted])
        assert all(part.local._version > old for part, old in zip(parts, versions, strict=True))
    with pytest.raises(sk.ArgumentError, match="its parts differ"):
        sk.load({"w": sk.Sharded.join(layers(whole, [0]) + layers(whole.half(), [1]))}, path)

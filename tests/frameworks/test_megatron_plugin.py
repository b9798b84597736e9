"""shardkeep.megatron, with Megatron-Core's real layers and `dist_checkpointing`."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, files_up_to, warns_on_rank_0
from megatron.core import ModelParallelConfig, dist_checkpointing, parallel_state, safe_globals
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing import optimizer as sharded_optimizer
from megatron.core.dist_checkpointing.strategies import fully_parallel
from megatron.core.dist_checkpointing.strategies import torch as stock_strategies
from megatron.core.dist_checkpointing.utils import replace_prefix_for_sharding
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from migration import (
    BATCH,
    DEVICE,
    assert_moves_and_survives,
    during_save,
    loss_of,
    samples,
)
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue
from ranks import on_ranks

import shardkeep as sk
import shardkeep.megatron
from shardkeep.megatron import TorchDistLoadShardedStrategy, TorchDistSaveShardedStrategy

LAYERS = 3
# Without this name for a path, the stock strategies cannot read their own folders on Python 3.13.
safe_globals.SafeDCPUnpickler._SAFE_CLASSES |= {("pathlib._local", "PosixPath")}


class Model(torch.nn.ModuleList):
    """Tensor-parallel over all ranks. The checkpoint stacks the layers, as with GPTModel."""

    def __init__(self):
        config = ModelParallelConfig(
            tensor_model_parallel_size=dist.get_world_size(), use_cpu_initialization=True
        )
        common = {"config": config, "init_method": torch.nn.init.xavier_normal_, "bias": True}
        super().__init__(
            torch.nn.ModuleList(
                [
                    ColumnParallelLinear(5, 12, **common),
                    RowParallelLinear(12, 5, input_is_parallel=True, skip_bias_add=False, **common),
                ]
            )
            for _ in range(LAYERS)
        )

    def forward(self, x):
        for up, down in self:
            x = x + down(up(x)[0].tanh())[0]
        return x

    def sharded_state_dict(self):
        state = {}
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(True)}
        for i, layer in enumerate(self):
            for j, linear in enumerate(layer):
                own = linear.sharded_state_dict(f"{i}.{j}.", ((0, i, LAYERS),), metadata)
                replace_prefix_for_sharding(own, f"{i}.", "layers.")
                state |= own
        return state


def state_of(model, optimizer, step):
    weights, moments = model.sharded_state_dict(), optimizer.state_dict()
    by_number = sharded_optimizer.get_param_id_to_sharded_param_map(weights, model.parameters())
    sharded_optimizer.optim_state_to_sharding_state(moments, by_number, exclude_keys=("step",))
    return {"model": weights, "optimizer": moments, "step": step}


def train(root, stock, until):
    """Keeps its newest step in a file, and finalizes a save a step later, as Megatron-LM does."""
    seed = torch.initial_seed()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(dist.get_world_size())
    strategies = stock_strategies if stock else shardkeep.megatron
    model, tracker, done = Model().to(DEVICE), root / "latest_checkpointed_iteration.txt", 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
    if seed:
        for parameter in model.parameters():
            optimizer.state[parameter] = {
                name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")
            }
        folder, strategy = root / tracker.read_text(), strategies.TorchDistLoadShardedStrategy()
        loaded = dist_checkpointing.load(state_of(model, optimizer, 0), folder, strategy)
        model.load_state_dict(loaded["model"])
        done = loaded["step"]
        for state in loaded["optimizer"]["state"].values():
            state["step"] = torch.tensor(float(done))
        optimizer.load_state_dict(loaded["optimizer"])

    losses, request = {}, None
    in_background = not stock and not shardkeep.megatron.wants_stock_saves()
    for step in range(done + 1, until + 1):
        batch = samples()[(step - 1) * BATCH :][:BATCH].to(DEVICE)
        (loss := loss_of(model(batch[:, None]))).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
        if step % 2 == 0:
            (folder := root / f"iter_{step:07}").mkdir(parents=True, exist_ok=True)
            request = dist_checkpointing.save(
                state_of(model, optimizer, step),
                str(folder),
                strategies.TorchDistSaveShardedStrategy(),
                async_sharded_save=in_background,
            )
        if step > done + 1 and (step % 2 == 1 or step == until):
            if request:
                request.execute_sync()
            if dist.get_rank() == 0:
                tracker.write_text(folder.name)
    return losses


@pytest.mark.quick
def test_a_run_moves_and_survives(jobs, tmp_path):
    assert_moves_and_survives(jobs, tmp_path, train)


def small_state(factor, rows=6):
    rank, size = dist.get_rank(), dist.get_world_size()
    own = (counting(rows, 4) * factor).chunk(size)[rank].to(DEVICE)
    same = (counting(3) * factor).to(DEVICE)
    return {
        "embed": ShardedTensor.from_rank_offsets(
            "embed[0]", own, (0, rank, size), allow_shape_mismatch=True
        ),
        "tied": [
            ShardedTensor.from_rank_offsets("same", same.clone(), replica_id=(rank, copy))
            for copy in range(2)
        ],
        "rng": ShardedObject("rng", [{"state": counting(2) * factor + rank}], (size,), (rank,)),
        "extra": {3: ShardedObject("extra", factor or None, (1,), (0,), replica_id=rank)},
        "iteration": factor,
    }


def save(folder, strategy, **options):
    folder.mkdir(exist_ok=True)
    return dist_checkpointing.save(small_state(1), str(folder), strategy, **options)


@pytest.mark.quick
@on_ranks(2)
def test_each_way_to_load_gives_what_the_stock_strategies_give(tmp_path):
    def outcome(strategies, folder):
        save(folder, strategies.TorchDistSaveShardedStrategy(), content_metadata={"version": 2})
        loader = strategies.TorchDistLoadShardedStrategy()
        lacking = small_state(0) | {"new": ShardedObject("new", 0, (1,), (0,), dist.get_rank())}
        del lacking["tied"]
        *_, missing, unexpected = dist_checkpointing.load(
            lacking, folder, loader, strict="return_all"
        )
        shapes = dist_checkpointing.load_tensors_metadata(folder, loader)
        return (
            dist_checkpointing.load(small_state(0), folder, loader),
            dist_checkpointing.load(small_state(2, rows=8), folder, loader),
            dist_checkpointing.load_common_state_dict(folder),
            {key: (one.global_shape, one.dtype) for key, one in shapes.items()},
            (missing, unexpected),
        )

    wanted = outcome(stock_strategies, tmp_path / "stock")
    assert_same(outcome(shardkeep.megatron, tmp_path / "ours"), wanted)
    assert not sk.verify(tmp_path / "ours").damage
    assert (tmp_path / "ours/index.pb").exists()


@pytest.mark.skipif(DEVICE == "cpu", reason="the wrappers exchange tensors on GPUs")
@on_ranks(2)
def test_the_fully_parallel_wrappers_take_the_strategies(tmp_path):
    save(tmp_path, fully_parallel.FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy()))
    loader = fully_parallel.FullyParallelLoadStrategyWrapper(TorchDistLoadShardedStrategy())
    loaded = dist_checkpointing.load(small_state(0), tmp_path, loader)
    assert_same(loaded["tied"], [counting(3).to(DEVICE)] * 2)


@on_ranks(2)
def test_megatrons_queue_finalizes_a_save_when_it_has_ended(tmp_path):
    queue, release = AsyncCallsQueue(cpu_shm_mode=DEVICE == "cpu"), threading.Event()
    alone = {"no_dist": DEVICE == "cpu"}
    first = save(tmp_path / "first", TorchDistSaveShardedStrategy(), async_sharded_save=True)
    queue.schedule_async_request(first)
    assert queue.maybe_finalize_async_calls(blocking=True, **alone)
    with during_save(1, lambda: release.wait(60)):
        request = save(tmp_path / "c", TorchDistSaveShardedStrategy(), async_sharded_save=True)
    try:
        queue.schedule_async_request(request)
        time.sleep(1)
        assert queue.maybe_finalize_async_calls(**alone) == []
        assert not dist_checkpointing.check_is_distributed_checkpoint(tmp_path / "c")
        dist.barrier()
    finally:
        release.set()
    assert queue.maybe_finalize_async_calls(blocking=True, **alone)
    assert dist_checkpointing.load_common_state_dict(tmp_path / "c")["iteration"] == 1
    queue.close()


@on_ranks(2)
def test_a_save_that_fails_is_never_marked_as_finished(tmp_path):
    with files_up_to(10 if dist.get_rank() == 1 else 1 << 30), warns_on_rank_0("large"):
        request = save(tmp_path, TorchDistSaveShardedStrategy(), async_sharded_save=True)
        with pytest.raises(sk.StorageError):
            request.execute_sync()
    assert not dist_checkpointing.check_is_distributed_checkpoint(tmp_path)

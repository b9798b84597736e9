"""A rank of the benchmark `frameworks`, which times one framework's saves of distilgpt2.

Each function below builds one contender, takes a step so that AdamW has its moments, and returns a
function that saves to a path and a function that waits until the save has ended.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.trials import Times, interleave

CASE, DEVICE, REPEATS, FOLDER = sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])
RUN = FOLDER / "run"
TOKENS = torch.arange(8)
Contender = tuple[Callable[[int], object], Callable[[], object]]


def distilgpt2() -> Any:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


def loss_of(model: Any) -> Any:
    return model(TOKENS[None].to(DEVICE), labels=TOKENS[None].to(DEVICE)).loss


def shard(model: Any, mesh: Any) -> Any:
    for layer in model.transformer.h:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def waiter(owner: Any) -> Callable[[], object]:
    return getattr(owner, "wait_for_checkpoint", lambda: None)


def of_transformers(module: str) -> Contender:
    arguments = transformers.TrainingArguments(
        RUN, max_steps=1, save_strategy="no", use_cpu=DEVICE == "cpu", disable_tqdm=True
    )
    texts = [{"input_ids": TOKENS, "labels": TOKENS}] * dist.get_world_size()
    trainer = import_module(module).Trainer(distilgpt2(), arguments, train_dataset=texts)
    trainer.train()
    trainer.control.should_training_stop = False
    return lambda _: trainer._save_checkpoint(trainer.model, None), waiter(trainer)


def of_accelerate(module: str, **options: Any) -> Contender:
    accelerator, model = import_module(module).Accelerator(cpu=DEVICE == "cpu"), distilgpt2()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(loss_of(model))
    optimizer.step()
    optimizer.zero_grad()
    return lambda n: accelerator.save_state(RUN / str(n), **options), waiter(accelerator)


def strategy_of(module: str, **options: Any) -> Any:
    if CASE.endswith("ddp"):
        return import_module(module).DDPStrategy(**options)
    sizes = {"data_parallel_size": dist.get_world_size(), "tensor_parallel_size": 1}
    return import_module(module).ModelParallelStrategy(**sizes, **options)


def of_lightning(module: str, asynchronous: bool = False) -> Contender:
    import lightning

    class Model(lightning.LightningModule):  # type: ignore[misc]
        def configure_model(self) -> None:
            model, mesh = distilgpt2(), self.device_mesh
            self.model = model if mesh is None else shard(model, mesh["data_parallel"])

        def training_step(self, batch: Any) -> Any:
            return loss_of(self.model)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    writer = lightning.pytorch.plugins.AsyncCheckpointIO() if asynchronous else None
    strategy = strategy_of(module, **({"checkpoint_io": writer} if writer else {}))
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=DEVICE,
        devices=dist.get_world_size(),
        max_steps=1,
        barebones=True,
    )
    trainer.fit(Model(), [0])
    trainer.lightning_module.zero_grad()

    def save(number: int) -> None:
        with getattr(strategy, "in_background", torch.no_grad)():
            trainer.save_checkpoint(RUN / f"{number}.ckpt")

    return save, writer.teardown if writer else waiter(strategy)


def of_fabric(module: str) -> Contender:
    import lightning

    options = {"parallelize_fn": lambda model, mesh: shard(model, mesh["data_parallel"])}
    strategy = strategy_of(module, **({} if CASE.endswith("ddp") else options))
    fabric = lightning.Fabric(strategy=strategy, accelerator=DEVICE, devices=dist.get_world_size())
    fabric.launch()
    model = fabric.setup_module(distilgpt2())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    fabric.backward(loss_of(model))
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}
    return lambda number: fabric.save(RUN / f"{number}.ckpt", state), waiter(strategy)


def of_torchtitan(module: str, mode: str) -> Contender:
    from torchtitan.components import optim

    model = shard(distilgpt2(), init_device_mesh(DEVICE, (dist.get_world_size(),)))
    settings = optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*")])
    optimizers = settings.build(model_parts=[model])
    loss_of(model).backward()
    optimizers.step()
    optimizers.zero_grad()
    schedule = optim.LRSchedulersContainer.Config()
    config = import_module(module).CheckpointManager.Config(interval=1, async_mode=mode)
    manager = config.build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedule.build(optimizers=optimizers, training_steps=1000),
        ema=None,
        extra_states={},
        sd_adapter=None,
        base_folder=str(RUN),
    )

    def save(number: int) -> None:
        manager.save(number + 1)
        manager.maybe_wait_for_staging()

    return save, manager.maybe_wait_for_saving


def of_megatron(module: str, asynchronous: bool = False, **options: Any) -> Contender:
    """Megatron has no GPT-2 of these shapes, so each rank has rows of the weights and moments."""
    from megatron.core import dist_checkpointing

    rank, size = dist.get_rank(), dist.get_world_size()
    rows = {
        f"{kind}.{name}": torch.randn(-(-len(whole) // size), *whole.shape[1:], device=DEVICE)
        for name, whole in distilgpt2().named_parameters()
        for kind in ("model", "exp_avg", "exp_avg_sq")
    }
    strategy = import_module(module).TorchDistSaveShardedStrategy(**options)
    requests: list[Any] = []

    def save(number: int) -> None:
        (RUN / str(number)).mkdir(parents=True, exist_ok=True)
        mark = dist_checkpointing.ShardedTensor.from_rank_offsets
        state = {key: mark(key, own, (0, rank, size)) for key, own in rows.items()}
        # Megatron-LM validates the shards only in a job's first save, if it may assume them fixed.
        request = dist_checkpointing.save(
            state, str(RUN / str(number)), strategy, number == 0, async_sharded_save=asynchronous
        )
        requests.append(request)

    return save, lambda: (request := requests.pop()) and request.execute_sync()


def contenders(framework: str) -> dict[str, Any]:
    ours = f"shardkeep.{framework}"
    if framework == "transformers":
        return {
            "shardkeep": partial(of_transformers, ours),
            "stock": partial(of_transformers, framework),
        }
    if framework == "accelerate":
        return {
            "shardkeep": partial(of_accelerate, ours),
            "stock": partial(of_accelerate, framework),
            "stock, torch.save": partial(of_accelerate, framework, safe_serialization=False),
        }
    if framework == "lightning":
        stock = partial(of_lightning, "lightning.pytorch.strategies")
        found = {"shardkeep": partial(of_lightning, ours), "stock": stock}
        return found | ({"stock, asynchronous": partial(stock, True)} if "ddp" in CASE else {})
    if framework == "fabric":
        stock = partial(of_fabric, "lightning.fabric.strategies")
        return {"shardkeep": partial(of_fabric, ours), "stock": stock}
    if framework == "torchtitan":
        stock = partial(of_torchtitan, "torchtitan.components.checkpointer")
        modes = ["async", *["async_with_pinned_mem"] * (DEVICE == "cuda")]
        found = {f"stock, {mode}": partial(stock, mode) for mode in modes}
        return {"shardkeep": partial(of_torchtitan, ours, "async")} | found
    stock = partial(of_megatron, "megatron.core.dist_checkpointing.strategies.torch")
    found = {f"stock, {n} threads": partial(stock, thread_count=n) for n in (1, 2)}
    return {"shardkeep": partial(of_megatron, ours, True)} | found


def trial(contender: Contender, numbers: Any) -> Times:
    """Times one save on the slowest rank, with nothing left to write back from the one before."""
    save, wait = contender
    dist.barrier()
    start = time.perf_counter()
    save(next(numbers))
    seconds = torch.tensor(time.perf_counter() - start, device=DEVICE)
    wait()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        shutil.rmtree(RUN)
        os.sync()
    return {"stall": seconds.item()}


def main() -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    trials: dict[str, Callable[[], Times]] = {
        name: partial(trial, make(), iter(range(REPEATS + 1)))
        for name, make in contenders(CASE.split()[0]).items()
    }
    interleave(trials, 1)
    spreads = interleave(trials, REPEATS)["stall"]
    if dist.get_rank() == 0:
        (FOLDER / "result.json").write_text(json.dumps(spreads))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

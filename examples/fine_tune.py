"""Fine-tunes a Hugging Face language model on text files, under FSDP2.

    torchrun --standalone --nproc-per-node 2 fine_tune.py runs/tuned 20 corpus.txt

The first job starts from the published weights. A later job, on any number of ranks, goes on from
the run's newest checkpoint. On SIGTERM, a job saves and stops.
"""

import argparse
import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardkeep as sk

BATCH = 12
CONTEXT = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder for checkpoints")
    parser.add_argument("steps", type=int)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
    parser.add_argument("--save-every", type=int, default=10)
    return parser.parse_args()


def published_folder(name: str) -> str:
    if os.path.isdir(name):
        return name
    return snapshot_download(name, allow_patterns=["config.json", "model*.safetensors*"])


def sharded_model(name: str, device: torch.device) -> torch.nn.Module:
    """Builds the model with random weights. Each rank allocates only its own shards."""
    config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    model.to_empty(device=device)
    model.initialize_weights()  # Also computes what no checkpoint holds, such as rotary tables.
    return model


def train(arguments: argparse.Namespace, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = "".join(path.read_text() for path in arguments.texts)
    tokens = torch.tensor(tokenizer(text).input_ids)
    model = sharded_model(arguments.model, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    # All ranks draw the same batch, and take their part of it. Dropout is each rank's own.
    sampler = torch.Generator().manual_seed(0)
    torch.manual_seed(rank)

    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "sampler": sampler,
        "rng": sk.RngState(),
    }
    with sk.Checkpointer(
        arguments.run,
        keep_last=2,
        every_steps=arguments.save_every,
        signals=[sk.preemption_signal()],
        deferred=True,
        assets=[model, tokenizer],
    ) as run:
        published = published_folder(arguments.model)
        resumed = run.resume(state, initial=published, initial_rules={"parts": ["model"]})
        for step in range(resumed.step + 1, arguments.steps + 1):
            starts = torch.randint(len(tokens) - CONTEXT, (max(BATCH, ranks), 1), generator=sampler)
            batch = tokens[starts[rank::ranks] + torch.arange(CONTEXT)].to(device)
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if rank == 0:
                print(f"step {step:4}  loss {loss.item():.4f}", flush=True)

            due = run.is_due(step)
            if due or step == arguments.steps:
                run.save(state, step)
            if due == "signal":
                break


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("shardkeep").setLevel(logging.INFO)
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""One language model under each kind of parallelism. All take the same steps, to rounding."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

BATCH, LENGTH, VOCABULARY, LAYERS = 12, 8, 101, 4


def device():
    """This rank's GPU in a job that has NCCL, and otherwise the CPU."""
    on_gpu = dist.is_initialized() and "nccl" in dist.get_backend()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def llama(seed):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=48,
        intermediate_size=60,
        num_hidden_layers=LAYERS,
        num_attention_heads=12,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    return model.cuda() if device().type == "cuda" else model


def distilgpt2(seed):
    """With seed 0 it has the published weights. Dropout is off."""
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False).eval()
    for parameter in model.parameters() if seed else ():
        parameter.detach().zero_()
    return model


@functools.cache
def mesh(*shape):
    return init_device_mesh(device().type, shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def layers_of(model):
    return model.model.layers if hasattr(model, "model") else model.transformer.h


def cross_entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Trainer:
    """`share` is this rank's number among those that divide the batch, and their count."""

    def __init__(self, model, share=None, optimizer=torch.optim.AdamW):
        self.model = model
        self.share = share or (dist.get_rank(), dist.get_world_size())
        # A GPU's default, foreach, cannot step DTensors together with plain parameters.
        options = {"foreach": False} if device().type == "cuda" else {}
        self.optimizer = optimizer(model.parameters(), lr=1e-2, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.state = {"model": model, "optim": self.optimizer, "scheduler": self.scheduler}

    def backward(self, inputs, targets):
        index, count = self.share
        loss = cross_entropy(self.model(inputs[index::count]).logits, targets[index::count])
        loss.backward()
        return loss.item()

    def step(self, number):
        """Returns this rank's loss, if it has one."""
        generator = torch.Generator().manual_seed(number)
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator).to(device())
        loss = self.backward(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return loss


def plain(model):
    return Trainer(model, (0, 1))


def ddp(model):
    return Trainer(DistributedDataParallel(model))


def zero(model):
    optimizer = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    return Trainer(DistributedDataParallel(model), optimizer=optimizer)


def compiled(model):
    layers = layers_of(model)
    layers[1].mlp = torch.compile(layers[1].mlp, backend="eager")
    return Trainer(torch.compile(DistributedDataParallel(model), backend="eager"))


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([type(layers_of(model)[0])])
    return Trainer(
        FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device(), **options)
    )


def fsdp1_original(model):
    return fsdp1(model, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)


def shard(model, over, **options):
    for module in (*layers_of(model), model):
        fully_shard(module, mesh=over, **options)
    return model


def fsdp2(model):
    return Trainer(shard(model, mesh(dist.get_world_size())))


def hsdp(model):
    return Trainer(shard(model, mesh(2, dist.get_world_size() // 2)))


def recomputed(model):
    layers = layers_of(model)
    for i, layer in enumerate(layers):
        layers[i] = checkpoint_wrapper(layer)
    return fsdp2(model)


def split(model, over):
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in layers_of(model):
        parallelize_module(layer, over, plan)
    return model


def tensor_parallel(model):
    return Trainer(split(model, mesh(dist.get_world_size())), (0, 1))


def fsdp2_tensor_parallel(model):
    grid = mesh(dist.get_world_size() // 2, 2)
    share = (grid["outer"].get_local_rank(), grid["outer"].size())
    return Trainer(shard(split(model, grid["inner"]), grid["outer"]), share)


def fsdp1_tensor_parallel(model):
    grid = mesh(dist.get_world_size() // 2, 2)
    trainer = fsdp1(split(model, grid["inner"]), device_mesh=grid["outer"], use_orig_params=True)
    trainer.share = (grid["outer"].get_local_rank(), grid["outer"].size())
    return trainer


class Stage(nn.Module):
    """Some layers of a Llama, under the names that they have there."""

    def __init__(self, whole, index, count):
        super().__init__()
        own = [i for i in range(LAYERS) if i * count // LAYERS == index]
        self.model = nn.Module()
        self.model.embed_tokens = whole.model.embed_tokens if index == 0 else None
        self.model.layers = nn.ModuleDict({str(i): whole.model.layers[i] for i in own})
        self.model.rotary_emb = whole.model.rotary_emb
        self.model.norm = whole.model.norm if index == count - 1 else None
        self.lm_head = whole.lm_head if index == count - 1 else None

    def forward(self, x):
        x = x if self.model.embed_tokens is None else self.model.embed_tokens(x)
        rotation = self.model.rotary_emb(x, torch.arange(LENGTH, device=x.device)[None])
        for layer in self.model.layers.values():
            x = layer(x, position_embeddings=rotation)
        return x if self.lm_head is None else self.lm_head(self.model.norm(x))


class Pipeline(Trainer):
    def __init__(self, model):
        index, count = dist.get_rank(), dist.get_world_size()
        super().__init__(Stage(model, index, count))
        self.state["model"] = self.stage = PipelineStage(self.model, index, count, device())
        self.schedule = ScheduleGPipe(self.stage, 4, loss_fn=cross_entropy)

    def backward(self, inputs, targets):
        losses = []
        if self.stage.is_last:
            self.schedule.step(target=targets, losses=losses)
        else:
            self.schedule.step(*([inputs] if self.stage.is_first else []))
        return torch.stack(losses).mean().item() if losses else None


SETUPS = {
    setup.__name__.lower(): setup
    for setup in (
        plain,
        ddp,
        zero,
        compiled,
        fsdp1,
        fsdp1_original,
        fsdp2,
        hsdp,
        recomputed,
        tensor_parallel,
        fsdp1_tensor_parallel,
        fsdp2_tensor_parallel,
        Pipeline,
    )
}

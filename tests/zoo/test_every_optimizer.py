"""Every optimizer of torch.optim and of pytorch_optimizer."""

import inspect
from functools import partial

import pytest
import pytorch_optimizer
import torch
from differential import MATCHED, NO_SHARDS, NO_TRAINING, check_alone, check_on_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import Training, cases

KINDS = {
    f"{prefix}{name}": kind
    for prefix, package in (("torch.", torch.optim), ("", pytorch_optimizer))
    for name, kind in inspect.getmembers(package, inspect.isclass)
    if kind.__module__.startswith(package.__name__)
    and all(hasattr(kind, method) for method in ("step", "state_dict", "zero_grad"))
    and kind is not torch.optim.Optimizer
}
# Settings that give an optimizer of torch more state, or another kind of it.
VARIANTS = {
    "torch.SGD-momentum": {"momentum": 0.9},
    "torch.Adam-amsgrad-fused": {"amsgrad": True, "fused": True},
    "torch.AdamW-foreach": {"foreach": True},
    "torch.RMSprop-centered": {"centered": True, "momentum": 0.5},
    "torch.LBFGS-wolfe": {"line_search_fn": "strong_wolfe"},
}
# Each setting goes to the optimizers that take it. The short periods make an optimizer's occasional
# work happen both before and after a save.
SETTINGS = {
    "grad_accu_steps": 2,
    "inverse_steps": 2,
    "k": 2,
    "lookahead_merge_time": 2,
    "max_iter": 2,
    "num_data": 100,
    "num_iterations": 20,
    "precondition_frequency": 2,
    "preconditioning_compute_steps": 2,
    "start_preconditioning_step": 2,
    "update_interval": 2,
    "update_period": 2,
    "update_proj_gap": 2,
    "warmup_steps": 2,
}
WITH_CLOSURE = {"torch.LBFGS", "AliG", "BSAM", "FriendlySAM", "LookSAM", "SAM", "WSAM"}
NAMES = [*KINDS, *VARIANTS]
QUICK = [
    *("torch.Adafactor", "torch.AdamW", "torch.LBFGS", "torch.Muon", "torch.SparseAdam"),
    *("AdaFactor", "AdaShift", "FlashAdamW", "Lookahead", "MADGRAD", "Prodigy", "SAM", "SM3"),
    *("SOAP", "ScheduleFreeAdamW", "Shampoo"),
]


class Optimizing(Training):
    @property
    def base(self):
        return self.name.partition("-")[0]

    def make_model(self):
        if self.base == "torch.SparseAdam":
            return nn.EmbeddingBag(14, 7, sparse=True)
        if self.base == "LoRARite":
            return nn.Sequential(nn.Linear(self.width, 4, bias=False), nn.Linear(4, 7, bias=False))
        if self.base == "DistributedMuon":
            return nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(4)))
        return super().make_model()

    def make_optimizer(self):
        kind = KINDS[self.base]
        matrices, vectors = self.groups()
        groups = [matrices, vectors]
        if self.base in ("torch.Muon", "torch.SparseAdam", "LoRARite", "SpectralSphere"):
            groups = [matrices]
        elif self.base in ("torch.LBFGS", "SafeFP16Optimizer"):
            groups = list(self.model.parameters())
        elif "use_muon" in inspect.getsource(inspect.getmodule(kind)) and self.base != "Magma":
            groups = [matrices | {"use_muon": True}, vectors | {"use_muon": False}]

        makers = {
            "params": lambda: groups,
            "model": lambda: self.model,
            "optimizer": lambda: torch.optim.AdamW(groups),
            "base_optimizer": lambda: torch.optim.AdamW,
        }
        takes = inspect.signature(kind).parameters
        arguments = {name: make() for name, make in makers.items() if name in takes}
        arguments |= {name: value for name, value in SETTINGS.items() if name in takes}
        # DTensor lacks many of the operations on lists of tensors.
        if "foreach" in takes and self.mesh is not None and self.name not in VARIANTS:
            arguments["foreach"] = False
        if self.base == "GSAM":
            base = torch.optim.AdamW(groups)
            rates = pytorch_optimizer.LinearScheduler(base, t_max=20, max_lr=1e-3)
            rho = pytorch_optimizer.ProportionScheduler(rates, max_lr=1e-3)
            arguments |= {"base_optimizer": base, "rho_scheduler": rho}
        optimizer = kind(**arguments, **VARIANTS.get(self.name, {}))
        if hasattr(optimizer, "train"):
            optimizer.train()
        return optimizer

    def loss(self):
        if self.base == "torch.SparseAdam":
            return (self.model((self.inputs * 5).long() % 14) - 1).square().mean()
        return super().loss()

    def update(self):
        if self.base in WITH_CLOSURE:
            self.backward()
            self.optimizer.step(self.backward)
        elif self.base == "GSAM":
            self.optimizer.step(lambda: (None, self.backward().detach()))
        elif self.base in ("AdaHessian", "SophiaH"):
            self.backward(create_graph=True)
            self.optimizer.step()
        elif self.base in ("LOMO", "AdaLOMO"):
            self.optimizer.fused_backward(self.loss(), lr=0.01)
        elif self.base == "PCGrad":
            self.optimizer.pc_backward([self.loss(), self.loss().sqrt()])
            self.optimizer.step()
        elif self.base == "SafeFP16Optimizer":
            self.optimizer.zero_grad()
            self.optimizer.backward(self.loss())
            self.optimizer.step()
        else:
            super().update()


class Replicated(Optimizing):
    def shard(self):
        # Otherwise DDP makes new buckets after its first step, and so rounds in another way.
        self.model = DistributedDataParallel(
            self.model, process_group=self.mesh.get_group(), find_unused_parameters=True
        )

    def share(self, batch):
        """Optimizers that use the loss, or gradients not averaged by DDP, get the whole batch."""
        is_whole = self.base in ("torch.LBFGS", "AliG", "AdaLOMO", "GSAM", "PCGrad")
        return batch if is_whole else super().share(batch)


def title_of(name):
    return "Optimizers of " + ("torch.optim" if name.startswith("torch.") else "pytorch_optimizer")


@pytest.mark.quick
def test_no_optimizer_is_left_out():
    assert set(pytorch_optimizer.optimizer.OPTIMIZER_LIST) <= set(KINDS.values())


@pytest.mark.parametrize("name", cases(NAMES, QUICK))
def test_in_one_process(jobs, count, tmp_path, name):
    if name == "CPUOffloadOptimizer" and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    outcome = check_alone(jobs, count, title_of(name), partial(Optimizing, name), tmp_path)
    assert outcome.kind != NO_TRAINING, outcome.reason
    if name.startswith("torch."):
        assert outcome.kind == MATCHED, outcome.reason


@pytest.mark.parametrize("name", cases(NAMES, QUICK))
def test_in_bfloat16(jobs, count, tmp_path, name):
    """With bfloat16 weights some optimizers keep float32 state, and some restore it as float32."""
    make = partial(Optimizing, name, dtype=torch.bfloat16)
    check_alone(jobs, count, f"{title_of(name)} in bfloat16", make, tmp_path)


@pytest.mark.parametrize("name", cases(NAMES, QUICK))
def test_under_fsdp2(jobs, count, tmp_path, name):
    """An optimizer that torch cannot step over shards runs under DDP instead."""
    title = title_of(name)
    # DistributedMuon shares its work out by itself, and aborts if the parameters are shards.
    if name != "DistributedMuon":
        outcome = check_on_ranks(jobs, count, title, partial(Optimizing, name), tmp_path / "fsdp2")
    if name == "DistributedMuon" or outcome.kind == NO_SHARDS:
        make = partial(Replicated, name)
        outcome = check_on_ranks(jobs, count, title, make, tmp_path / "ddp", under="DDP")
    if name.startswith("torch."):
        assert outcome.kind == MATCHED, outcome.reason

"""Every scheduler of torch.optim, and those of pytorch_optimizer that have a state_dict."""

import inspect
from functools import partial

import pytest
import pytorch_optimizer
import torch
from differential import MATCHED, check_alone, check_on_ranks
from torch.optim import lr_scheduler, swa_utils
from training import Training, cases

KINDS = {
    name: kind
    for package in (lr_scheduler, swa_utils, pytorch_optimizer)
    for name, kind in inspect.getmembers(package, inspect.isclass)
    if issubclass(kind, lr_scheduler.LRScheduler) and not name.endswith("LRScheduler")
} | {
    name: getattr(pytorch_optimizer, name)
    for name in ("get_chebyshev_schedule", "get_wsd_schedule")
}
QUICK = ["CyclicLR", "LambdaLR", "MultiStepLR", "ReduceLROnPlateau", "SequentialLR"]


class Decay:
    """LambdaLR saves the attributes of a callable object."""

    def __init__(self):
        self.calls = 0

    def __call__(self, _epoch):
        self.calls += 1
        return 0.97**self.calls


# Each setting goes to the schedulers that take it, and makes the rate change both before and after
# a save.
SETTINGS = {
    "T_0": 2,
    "T_max": 7,
    "T_mult": 2,
    "base_lr": 0.01,
    "first_cycle_steps": 4,
    "gamma": 0.8,
    "max_lr": 0.1,
    "milestones": [2, 5, 7],
    "num_decay_steps": 6,
    "num_epochs": 16,
    "num_stable_steps": 2,
    "num_warmup_steps": 2,
    "patience": 1,
    "step_size": 2,
    "step_size_up": 4,
    "swa_lr": 0.01,
    "threshold": 0.9,
    "total_iters": 8,
    "total_steps": 12,
}


class Scheduling(Training):
    def __init__(self, name, seed, mesh=None):
        super().__init__(name, seed, mesh)
        self.state["scheduler"] = self.make_scheduler(name)

    def make_optimizer(self):
        matrices, vectors = self.groups()
        return torch.optim.SGD([matrices, vectors | {"lr": 0.02}], lr=0.05, momentum=0.9)

    def make_scheduler(self, name):
        takes = inspect.signature(KINDS[name]).parameters
        arguments = {key: value for key, value in SETTINGS.items() if key in takes}
        if "lr_lambda" in takes:
            arguments["lr_lambda"] = [Decay(), lambda epoch: 0.9**epoch]
        if "schedulers" in takes:
            inner = ("LinearLR", "MultiStepLR", "CosineAnnealingLR", "ExponentialLR")
            arguments["schedulers"] = [self.make_scheduler(each) for each in inner]
        return KINDS[name](optimizer=self.optimizer, **arguments)

    def update(self):
        super().update()
        metric = [1.0] if self.name == "ReduceLROnPlateau" else []
        self.state["scheduler"].step(*metric)


@pytest.mark.parametrize("check", [check_alone, check_on_ranks])
@pytest.mark.parametrize("name", cases(KINDS, QUICK))
def test_scheduler(jobs, count, tmp_path, name, check):
    outcome = check(jobs, count, "Schedulers", partial(Scheduling, name), tmp_path)
    assert outcome.kind == MATCHED, outcome.reason

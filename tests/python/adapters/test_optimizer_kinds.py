"""What an optimizer or a scheduler makes of state that another one, or torch, has saved."""

import copy

import pytest
import torch
from checks import assert_same, mlp, train
from torch import nn, optim
from torch.optim import lr_scheduler

import shardkeep as sk


def trained(make, seed=0, steps=2, dtype=torch.float32):
    model = mlp(seed).to(dtype)
    train(model, optimizer := make(model.parameters()), steps)
    return {"model": model, "optim": optimizer}


def save_as(how, state, path):
    if how == "native":
        sk.save(state, path)
    else:
        torch.save({key: part.state_dict() for key, part in state.items()}, path)


def with_momentum(parameters):
    return optim.SGD(parameters, 0.1, momentum=0.9)


def assert_refused(state, path, key):
    before = copy.deepcopy({name: part.state_dict() for name, part in state.items()})
    with pytest.raises(sk.MismatchError, match=f"'{key}'.*of no use to") as refusal:
        sk.load(state, path)
    assert not refusal.value.state_modified
    assert_same({name: part.state_dict() for name, part in state.items()}, before)


@pytest.mark.parametrize("how", ["native", "torch"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (with_momentum, optim.AdamW),
        (optim.SGD, optim.AdamW),
        (optim.AdamW, with_momentum),
        (optim.Adam, optim.Adamax),
        (optim.RMSprop, optim.Adadelta),
    ],
)
def test_another_kind_of_optimizer_is_refused(path, how, theirs, ours):
    save_as(how, trained(theirs), path)
    assert_refused(state := trained(ours, 1, 0), path, "optim")
    sk.load(state, path, drop="optim")


@pytest.mark.parametrize("how", ["native", "torch"])
@pytest.mark.parametrize("ours", [optim.AdamW, lambda p: optim.Adam(p, fused=True)])
def test_adam_loads_into_its_relatives(path, how, ours):
    save_as(how, saved := trained(optim.Adam), path)
    state, wanted = trained(ours, 1, 0), trained(ours, 1, 0)
    sk.load(state, path)
    wanted["optim"].load_state_dict(saved["optim"].state_dict())
    assert_same(state["optim"].state_dict(), wanted["optim"].state_dict())


@pytest.mark.parametrize("how", ["native", "torch"])
def test_another_kind_of_scheduler_is_refused(path, how):
    saved, state = trained(optim.Adam), trained(optim.Adam, 1)
    save_as(how, saved | {"rates": lr_scheduler.StepLR(saved["optim"], 3)}, path)
    state["rates"] = lr_scheduler.CosineAnnealingLR(state["optim"], 9)
    assert_refused(state, path, "rates")


def test_names_in_a_torch_file_beat_positions(path):
    def make(order):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
        return {"model": model, "optim": optim.Adam(order(list(model.named_parameters())))}

    saved, state = make(list), make(lambda named: named[::-1])
    train(*saved.values())
    save_as("torch", saved, path)
    sk.load(state, path)
    for ours, theirs in zip(state["model"].parameters(), saved["model"].parameters(), strict=True):
        assert_same(state["optim"].state[ours], saved["optim"].state[theirs])


class WithMasters(optim.Optimizer):
    """It steps float32 copies of the parameters. torch's load_state_dict would cast those."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-4})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.float())
            parameter.copy_(master.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]))

    def put_back(self, saved):
        for i, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter]["master"] = saved["state"][i]["master"].clone()


class Overriding(WithMasters):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.put_back(saved)


def hooked(parameters):
    optimizer, seen = WithMasters(parameters), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved))
    optimizer.register_load_state_dict_post_hook(lambda own: own.put_back(seen.pop()))
    return optimizer


@pytest.mark.parametrize("how", ["native", "torch"])
@pytest.mark.parametrize("make", [WithMasters, Overriding, hooked])
def test_float32_state_of_bfloat16_parameters_keeps_its_precision(path, how, make):
    save_as(how, saved := trained(make, dtype=torch.bfloat16), path)
    sk.load(state := trained(make, 1, 0, torch.bfloat16), path)
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())


def test_a_patched_optimizer_is_called(path):
    def patched(parameters):
        optimizer = optim.Adam(parameters)
        save, load = optimizer.state_dict, optimizer.load_state_dict

        def load_state_dict(saved):
            optimizer.calls = saved.pop("calls")
            load(saved)

        optimizer.calls = 0
        optimizer.state_dict = lambda: save() | {"calls": optimizer.calls}
        optimizer.load_state_dict = load_state_dict
        return optimizer

    (saved := trained(patched))["optim"].calls = 5
    sk.save(saved, path)
    sk.load(state := trained(patched, 1, 0), path)
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after = lr_scheduler.StepLR(optimizer, 2)
        self.noise = torch.Generator()
        super().__init__(optimizer)

    def get_lr(self):
        return [0.5]


def test_the_live_objects_within_a_scheduler_are_filled(path):
    saved, scheduler = (WarmUp(trained(optim.Adam)["optim"]) for _ in range(2))
    saved.after.last_epoch = 7
    saved.noise.manual_seed(3)
    sk.save({"rates": saved}, path)
    sk.load({"rates": scheduler}, path)
    assert (scheduler.after.last_epoch, scheduler.noise.initial_seed()) == (7, 3)
    assert scheduler.optimizer.param_groups[0]["lr"] == 0.5


def test_a_live_object_in_an_optimizers_state_needs_pickle(path):
    saved, state = trained(optim.Adam), trained(optim.Adam, 1, 0)
    saved["optim"].state[saved["model"][0].bias]["projector"] = nn.Identity()
    with pytest.raises(sk.ArgumentError, match=r"projector.*allow_pickle"):
        sk.save(saved, path)
    sk.save(saved, path, allow_pickle=True)
    sk.load(state, path, allow_pickle=True)
    assert isinstance(state["optim"].state[state["model"][0].bias]["projector"], nn.Identity)


def test_a_group_that_was_added_after_the_scheduler(path):
    def make():
        optimizer = optim.SGD((model := mlp())[0].parameters(), 0.1)
        rates = lr_scheduler.StepLR(optimizer, 5)
        optimizer.add_param_group({"params": model[2].parameters()})
        return {"model": model, "optim": optimizer, "rates": rates}

    (saved := make())["optim"].param_groups[1]["lr"] = 0.25
    sk.save(saved, path)
    sk.load(state := make(), path)
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())


def test_a_tensor_of_any_shape_that_is_added_to_the_state_of_adam(path):
    saved, state = trained(optim.Adam), trained(optim.Adam, 1, 0)
    saved["optim"].state[saved["model"][0].bias]["basis"] = torch.eye(4)
    sk.save(saved, path)
    sk.load(state, path)
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())

"""Optimizer state and settings, in one process."""

import copy
import functools

import pytest
import torch
from checks import assert_same, counting, mlp, train
from safetensors.torch import save_file
from torch import optim

import shardkeep as sk
from shardkeep._introspection import leaves

KINDS = {
    kind.__name__: kind
    for kind in (
        optim.Adadelta,
        optim.Adafactor,
        optim.Adagrad,
        optim.Adam,
        optim.AdamW,
        optim.Adamax,
        optim.ASGD,
        optim.NAdam,
        optim.RAdam,
        optim.Rprop,
    )
} | {
    "amsgrad": functools.partial(optim.Adam, amsgrad=True, fused=True),
    "tensor rate": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
    "LBFGS": functools.partial(optim.LBFGS, max_iter=2, lr=0.1),
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "SGD": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
}


def make(kind, seed, dtype=torch.float32, **options):
    model = mlp(seed, **options).to(dtype)
    return {"model": model, "optim": KINDS.get(kind, kind)(model.parameters())}


def go_on(state, steps=2):
    train(state["model"], state["optim"], steps)
    return state["model"].state_dict()


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_on_with_the_same_bits(path, kind, used):
    saved, state = make(kind, 0), make(kind, 1)
    go_on(saved)
    if used:
        go_on(state, 5)
    sk.save(saved, path)
    sk.load(state, path)
    assert_same(go_on(state), go_on(saved))


@pytest.mark.parametrize("kind", KINDS)
def test_it_goes_on_from_a_file_that_does_not_name_its_class(path, kind):
    saved, state = make(kind, 0), make(kind, 1)
    go_on(saved)
    torch.save({key: part.state_dict() for key, part in saved.items()}, path)
    sk.load(state, path)
    assert_same(go_on(state), go_on(saved))


def test_a_fresh_one_takes_no_step_and_leaves_gradients_alone(path):
    saved, state = make("Adam", 0), make("Adam", 1)
    go_on(saved, 1)
    sk.save(saved, path)
    state["model"](counting(1, 5)).sum().backward()
    gradient = state["model"][0].weight.grad.clone()
    state["optim"].register_step_pre_hook(lambda *_: pytest.fail("it was stepped"))
    sk.load(state, path)
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())
    assert_same(state["model"][0].weight.grad, gradient)


def test_it_loads_from_a_flat_file(tmp_path):
    saved, state = make("Adam", 0), make("Adam", 1)
    go_on(saved)
    flat = {name: v for name, v in leaves(sk.gather(saved)) if isinstance(v, torch.Tensor)}
    save_file(flat, tmp_path / "flat.safetensors")
    sk.load(state, tmp_path / "flat.safetensors", drop="optim.settings")
    assert_same(go_on(state), go_on(saved))


def test_saving_a_new_one_has_no_side_effect(path):
    saved, used = make("AdamW", 0), make("AdamW", 1)
    sk.save(saved, path)
    assert not saved["optim"].state
    assert_same(go_on(saved), go_on(make("AdamW", 0)))
    go_on(used)
    sk.load(used, path)
    assert not used["optim"].state


def test_partial_state_and_an_empty_group_come_back_exactly(path):
    def grouped(seed, rates):
        model = mlp(seed)
        groups = zip((model[0].parameters(), [], model[2].parameters()), rates, strict=True)
        return {"model": model, "optim": optim.Adam([{"params": p, "lr": r} for p, r in groups])}

    saved, state = grouped(0, (0.1, 0.2, 0.3)), grouped(1, (1, 1, 1))
    saved["model"][2].requires_grad_(False)
    go_on(saved)
    saved["model"][0].requires_grad_(False)
    go_on(state)
    sk.save(saved, path)
    sk.load(state, path)
    assert list(state["optim"].state_dict()["state"]) == [0, 1]
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())


def test_groups_go_by_name_and_not_by_position(path):
    model = mlp()
    layers = [{"params": model[i].parameters(), "lr": 0.1 + i, "role": i} for i in (0, 2)]
    sk.save({"model": model, "optim": optim.SGD(layers)}, path)
    swapped = optim.SGD([{"params": model[i].parameters()} for i in (2, 0)])
    sk.load({"model": model, "optim": swapped}, path)
    assert [(group["lr"], group["role"]) for group in swapped.param_groups] == [(2.1, 2), (0.1, 0)]

    joined = {"model": model, "optim": optim.SGD(model.parameters(), lr=7)}
    with pytest.raises(sk.MismatchError, match="share a group"):
        sk.load(joined, path)
    sk.load(joined, path, drop="optim.settings")
    assert joined["optim"].param_groups[0]["lr"] == 7


def test_parameters_of_several_models_take_their_keys_as_names(path):
    scale, first, second = torch.nn.Parameter(torch.ones(())), mlp(), mlp()
    optimizer = optim.SGD([scale, first[0].bias, second[0].bias])
    sk.save({"optim": optimizer, "nets": [first, second], "scale": scale}, path)
    assert list(sk.read(path)["optim"]["settings"]) == ["scale", "nets.0.0.bias", "nets.1.0.bias"]
    with pytest.raises(sk.ArgumentError, match=r"'optim': parameter 0 .*OptimizerState"):
        sk.save({"optim": optimizer, "net": first}, path, overwrite=True)


def test_state_follows_a_cast_model(path):
    saved, state = make("NAdam", 0), make(type("Mine", (optim.NAdam,), {}), 1, torch.bfloat16)
    go_on(saved)
    sk.save(saved, path)
    assert "optim.state.0.bias.exp_avg" in [cast.key for cast in sk.load(state, path).cast]
    fields = state["optim"].state[state["model"][0].bias]
    assert (fields["exp_avg"].dtype, fields["mu_product"].dtype) == (torch.bfloat16, torch.float32)


class Custom(optim.Optimizer):
    """Keeps fp32 copies, a matrix of its own shape, text, and state of no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        self.state["steps"] = self.state.get("steps", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            master = parameter.detach().float() + 1e-4
            self.state[parameter] = {"master": master, "square": counting(7, 7), "phase": "warm"}
            self.state[parameter]["inner"] = {
                "bases": [master[:1], "text"],
                "n": torch.tensor(1001),
            }


@pytest.mark.parametrize("format", ["native", "torch", "dcp"])
def test_an_optimizer_of_ones_own_loses_nothing(path, format):
    saved, state = make(Custom, 0, torch.bfloat16), make(Custom, 1, torch.bfloat16)
    go_on(saved)
    sk.save(saved, path) if format == "native" else sk.export(saved, path, format=format)
    sk.load(state, path)
    assert_same(state["optim"].state_dict(), saved["optim"].state_dict())


def test_state_of_another_shape_is_reported_or_resized(path):
    saved, state = make("Adam", 0), make("Adam", 1, width=8)
    go_on(saved)
    sk.save(saved, path)
    before = copy.deepcopy(state["optim"].state_dict()["state"])
    report = sk.load(state, path, strict=False)
    assert "optim.state.0.bias.exp_avg" in [mismatch.key for mismatch in report.mismatched]
    assert (before, list(state["optim"].state_dict()["state"])) == ({}, [3])

    sk.load(state, path, resize="*")
    moment = state["optim"].state[state["model"][0].bias]["exp_avg"]
    assert_same(moment[:6], saved["optim"].state[saved["model"][0].bias]["exp_avg"])
    assert moment[6:].tolist() == [0, 0]


def test_state_that_is_dropped_keeps_its_values(path):
    saved, state = make("Adam", 0), make("Adam", 1)
    go_on(saved)
    go_on(state, 3)
    sk.save(saved, path)
    before = copy.deepcopy(state["optim"].state_dict()["state"])
    sk.load(state, path, drop="optim.state")
    assert_same(state["optim"].state_dict()["state"], before)
    sk.load(state, path, drop="*.exp_avg_sq")
    wanted = saved["optim"].state_dict()["state"][0] | {"exp_avg_sq": before[0]["exp_avg_sq"]}
    assert_same(state["optim"].state_dict()["state"][0], wanted)


def test_a_rate_in_a_tensor_stays_that_tensor(path):
    saved, state = make("tensor rate", 0), make("tensor rate", 1)
    rate = state["optim"].param_groups[0]["lr"].fill_(5)
    handle = sk.async_save(saved, path, deferred=True)
    saved["optim"].param_groups[0]["lr"].fill_(7)
    handle.result()
    sk.load(state, path)
    assert state["optim"].param_groups[0]["lr"] is rate
    assert rate == torch.tensor(0.01)


def test_a_load_in_inference_mode_can_be_trained_on(path):
    saved, state = make("Adam", 0), make("Adam", 1)
    go_on(saved)
    sk.save(saved, path)
    with torch.inference_mode():
        sk.load(state, path)
    assert_same(go_on(state), go_on(saved))


def test_a_scheduler_refuses_groups_in_another_order(path):
    def scheduled(*order):
        model = mlp()
        optimizer = optim.SGD([{"params": model[i].parameters(), "lr": 0.1 + i} for i in order])
        return {
            "m": model,
            "o": optimizer,
            "s": optim.lr_scheduler.LambdaLR(optimizer, lambda n: n),
        }

    sk.save(scheduled(0, 2), path)
    with pytest.raises(sk.MismatchError, match="order of its optimizer's groups"):
        sk.load(scheduled(2, 0), path)


def test_state_crosses_between_tied_and_untied_models(path):
    def pair(tied):
        model = torch.nn.Sequential(*(torch.nn.Linear(5, 5, bias=False) for _ in range(2)))
        if tied:
            model[1].weight = model[0].weight
        return {"model": model, "optim": optim.Adam(model.parameters())}

    saved, apart, again = pair(True), pair(False), pair(True)
    go_on(saved)
    sk.save(saved, path)
    sk.load(apart, path)
    fields = saved["optim"].state_dict()["state"][0]
    assert_same(apart["optim"].state_dict()["state"], {0: fields, 1: fields})
    sk.save(apart, path, overwrite=True)
    sk.load(again, path)
    assert_same(go_on(again), go_on(saved))


def test_names_do_not_depend_on_the_order_of_the_state(path):
    model = mlp()
    optimizer = optim.SGD(model[2].parameters())
    sk.save({"head": model[2], "model": model, "optim": optimizer}, path)
    assert list(sk.read(path)["optim"]["settings"]) == ["2.weight", "2.bias"]

"""Modules, schedulers, generators and other live objects, in one process."""

import random

import numpy as np
import pytest
import torch
from checks import assert_same, counting, mlp, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import lr_scheduler

import shardkeep as sk


def test_wrappers_at_any_depth_leave_no_trace_in_names(path):
    def make(seed):
        return nn.ModuleDict({"module": mlp(seed), "norm": nn.BatchNorm1d(3)})

    wrapped = make(0)
    wrapped["module"][0] = checkpoint_wrapper(nn.DataParallel(wrapped["module"][0]))
    wrapped = nn.DataParallel(torch.compile(nn.DataParallel(wrapped)))
    sk.save(wrapped, path)
    assert_same(sk.read(path), dict(make(0).state_dict()))
    sk.save(make(1), path, overwrite=True)
    sk.load(wrapped, path)
    assert_same(dict(enumerate(wrapped.parameters())), dict(enumerate(make(1).parameters())))


def test_a_key_that_a_module_lacks_is_an_error_and_other_parts_are_not(path):
    sk.save({"model": mlp(), "step": 3}, path)
    assert sk.load({"model": mlp(1)}, path).unexpected == ["step"]
    with pytest.raises(sk.MismatchError, match=r"no rank wants 'model\.2\.weight'"):
        sk.load({"model": mlp(1)[:1]}, path)


def language_model(tied):
    model = nn.ModuleDict({"embed": nn.Embedding(300, 64), "head": nn.Linear(64, 300, bias=False)})
    model.register_buffer("table", torch.ones(3), persistent=False)
    if tied:
        model["head"].weight = model["embed"].weight
    return model


def test_tied_weights_are_stored_once_and_separate_ones_both(path):
    tied, separate = language_model(True), language_model(False)
    assert sk.save(tied, path / "tied").bytes_written < 1.2 * tied["head"].weight.nbytes
    sk.save(separate, path / "separate")
    assert_same(sk.read(path / "separate"), dict(separate.state_dict()))
    sk.load(separate, path / "tied")
    assert_same(separate["head"].weight, tied["embed"].weight)
    with pytest.raises(sk.MismatchError, match="one tensor in the state"):
        sk.load(tied, path / "separate")


def test_a_meta_model_gets_memory_for_what_is_loaded_and_keeps_its_ties(path):
    saved = language_model(True)
    sk.save({"model": saved}, path)
    with torch.device("meta"):
        model = language_model(True)
        model["more"] = nn.Linear(2, 2, bias=False)
    weight = model["embed"].weight
    weight.note = "kept"
    with pytest.raises(sk.MismatchError, match="more"):
        sk.load({"model": model}, path)
    assert weight.is_meta

    with pytest.warns(sk.CheckpointWarning, match="'model.table', 'model.more.weight'") as warned:
        report = sk.load({"model": model}, path, strict=False)
    assert warned[0].filename == __file__
    assert report.unfilled == ["model.table", "model.more.weight"]
    assert model["head"].weight is model["embed"].weight is weight
    assert (type(weight), weight.requires_grad, weight.note) == (nn.Parameter, True, "kept")
    assert_same(weight, saved["embed"].weight)


def test_a_recurrent_meta_model_runs(path):
    sk.save(saved := nn.LSTM(2, 3), path)
    sk.load(model := nn.LSTM(2, 3, device="meta"), path)
    assert_same(model(counting(4, 2))[0], saved(counting(4, 2))[0])


def test_lazy_parameters_take_the_saved_shape(path):
    def make():
        model = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d())
        return {"model": model, "optim": torch.optim.Adam(model.parameters())}

    saved, state = make(), make()
    train(saved["model"], saved["optim"])
    sk.save(saved, path)
    sk.load(state, path)
    for each in saved, state:
        train(each["model"], each["optim"])
    assert_same(state["model"].state_dict(), saved["model"].state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_quantization_observers_take_the_saved_shape(path):
    from torch.ao import quantization

    def make():
        model = mlp()
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        return quantization.prepare_qat(model)

    saved, model = make(), make()
    saved(counting(4, 5))
    assert saved[0].weight_fake_quant.scale.shape != model[0].weight_fake_quant.scale.shape
    sk.save(saved, path)
    sk.load(model, path)
    assert_same(model.state_dict(), saved.state_dict())


class Customised(nn.Linear):
    """It has extra state, and saves its bias doubled."""

    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "bias"] = self.bias.detach() * 2

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "bias"] = state[prefix + "bias"] / 2
        super()._load_from_state_dict(state, prefix, *rest)


@pytest.mark.parametrize(
    ("saved", "fresh"), [({"a": 1}, {"b": 2}), (counting(5), torch.zeros(0)), (counting(2), None)]
)
def test_a_modules_own_saving_and_loading_are_used(path, saved, fresh):
    source, model = nn.Sequential(Customised(saved)), nn.Sequential(Customised(fresh))
    sk.save(source, path)
    assert_same(sk.read(path)["0.bias"], source[0].bias * 2)
    sk.load(model, path)
    assert_same(model[0].bias, source[0].bias)
    assert_same(model[0].extra, saved)


def test_several_parts_are_one_model(path):
    whole = mlp(0)
    parts = [mlp(1)[:1], mlp(1)[1:]]
    optimizers = [torch.optim.SGD(part.parameters(), momentum=0.9) for part in parts]
    train(whole, optimizer := torch.optim.SGD(whole.parameters(), momentum=0.5))
    sk.save({"model": whole, "optim": optimizer}, path)
    state = {"model": sk.ModelState(parts), "optim": sk.OptimizerState(parts, optimizers)}
    sk.load(state, path)
    assert_same(sk.gather(state), sk.read(path))
    with pytest.raises(sk.ArgumentError, match=r"two parts of the model have a '0\.weight'"):
        sk.gather(sk.ModelState([mlp(), mlp()]))


SCHEDULERS = {
    "step": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=4), lr_scheduler.ExponentialLR(o, 0.5)], [4]
    ),
}


@pytest.mark.parametrize("parts", [None, ["scheduler"]])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_goes_on_with_or_without_its_optimizer(path, kind, parts):
    def make():
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        return {"model": model, "scheduler": SCHEDULERS[kind](optimizer), "optim": optimizer}

    def rates(state):
        for _ in range(3):
            yield state["optim"].param_groups[0]["lr"]
            train(state["model"], state["optim"])
            state["scheduler"].step()

    saved, state = make(), make()
    list(rates(saved))
    sk.save(saved, path)
    sk.load(state, path, parts=parts)
    assert list(rates(state)) == list(rates(saved))


def test_a_gradient_scaler(path):
    saved = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=7)
    sk.save({"scaler": saved, "off": torch.amp.GradScaler("cpu", enabled=False)}, path)
    state = {
        "scaler": torch.amp.GradScaler("cpu"),
        "off": torch.amp.GradScaler("cpu", enabled=False),
    }
    sk.load(state, path)
    assert state["scaler"].state_dict() == saved.state_dict()


def test_generators_repeat_their_draws(path):
    own = torch.Generator().manual_seed(5)

    def draw():
        numbers = [torch.randn(1).item(), torch.rand(1, generator=own).item()]
        return [*numbers, random.gauss(0, 1), np.random.normal()]

    state = {"rng": sk.RngState(), "own": own}
    draw()
    sk.save(state, path)
    first = draw()
    sk.load(state, path)
    assert draw() == first


class Trainer:
    """Holds other live objects, and has keys only once it has been used."""

    def __init__(self, seed, **more):
        self.model = mlp(seed)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.more = more

    def state_dict(self):
        return {"optim": self.optimizer, "model": self.model, **self.more}

    def load_state_dict(self, state):
        self.more = {key: state[key] for key in state.keys() - {"optim", "model"}}


def test_any_object_with_a_state_dict(path):
    saved, trainer = Trainer(0, epoch=3, best={"loss": 0.5}), Trainer(1, epoch=0)
    train(saved.model, saved.optimizer)
    sk.save({"trainer": saved}, path)
    sk.load({"trainer": trainer}, path)
    assert_same(sk.gather({"trainer": trainer}), sk.read(path))


def test_an_objects_exception_is_the_cause_of_the_error(path):
    trainer = Trainer(0)
    sk.save({"trainer": trainer}, path)
    trainer.load_state_dict = lambda state: state["absent"]
    with pytest.raises(sk.Error, match="'trainer': KeyError: 'absent'") as failure:
        sk.load({"trainer": trainer}, path)
    assert isinstance(failure.value.__cause__, KeyError)
    assert failure.value.state_modified


class Wrapper(torch.Tensor):
    """A subclass that keeps its elements in other tensors."""

    def __new__(cls, **inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner["data_"].shape)
        vars(self).update(inner)
        return self

    def __tensor_flatten__(self):
        return list(vars(self)), None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(**inner)

    @classmethod
    def __torch_dispatch__(cls, *args):
        raise NotImplementedError


def test_tensor_subclasses(path):
    sk.save({"w": Wrapper(data_=counting(3))}, path)
    assert_same(sk.read(path), {"w": counting(3)})
    with pytest.raises(sk.MismatchError, match=r"'w'.*plain tensor.*Wrapper"):
        sk.load({"w": Wrapper(data_=counting(3), scale=counting(1))}, path)
    sk.save({"w": Wrapper(data_=counting(3), scale=counting(1) + 2)}, path, overwrite=True)
    sk.load({"w": (live := Wrapper(data_=torch.zeros(3), scale=torch.zeros(1)))}, path)
    assert_same([live.data_, live.scale], [counting(3), counting(1) + 2])

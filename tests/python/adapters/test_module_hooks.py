"""A module's own hooks, overrides and extra state decide as they do in load_state_dict."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from checks import assert_same, counting, mlp
from ranks import on_ranks
from setups import mesh
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import shardkeep as sk


def through_torch(source, target):
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    target.load_state_dict(torch.load(file, weights_only=False))
    return target


class WithExtra(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = copy.deepcopy(extra)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


EXTRAS = {
    "none": None,
    "empty dict": {},
    "empty list": [],
    "empty tensor": torch.zeros(0),
    "short": counting(2),
    "long": counting(5),
    "float64": counting(2, dtype=torch.float64) + 1e-12,
    "bytes": counting(7, dtype=torch.uint8),
    "one key": {"a": counting(2)},
    "other keys": {"b": counting(3), "n": 4},
    "list": [counting(1), counting(2)],
    "longer list": [counting(3), counting(2), 5],
    "tuple": (counting(2), "x"),
    "number": 3,
}


@pytest.mark.parametrize("saved", EXTRAS)
def test_extra_state_is_what_was_saved_whatever_the_fresh_module_has(path, saved):
    source = nn.Sequential(WithExtra(EXTRAS[saved]))
    sk.save({"model": source}, path)
    for name, fresh in EXTRAS.items():
        sk.load({"model": (model := nn.Sequential(WithExtra(fresh)))}, path)
        assert repr(model[0].extra) == repr(EXTRAS[saved]), name
        assert_same(model[0].extra, EXTRAS[saved], name)


def test_an_old_batch_norm_file_has_no_count(tmp_path):
    old = nn.Sequential(nn.BatchNorm1d(3)).state_dict()
    del old["0.num_batches_tracked"]
    old["0.running_mean"] += 1
    old._metadata["0"]["version"] = 1
    torch.save(old, tmp_path / "old.pt")
    wanted, model = nn.Sequential(nn.BatchNorm1d(3)), nn.Sequential(nn.BatchNorm1d(3))
    wanted.load_state_dict(old)
    assert not sk.load(model, tmp_path / "old.pt").missing
    assert_same(model.state_dict(), wanted.state_dict())

    old._metadata["0"]["version"] = 2
    torch.save(old, tmp_path / "new.pt")
    with pytest.raises(sk.MismatchError, match="num_batches_tracked"):
        sk.load(model, tmp_path / "new.pt")


def rename_gamma(_module, values, prefix, *_):
    if prefix + "gamma" in values:
        values[prefix + "weight"] = values.pop(prefix + "gamma")


def with_gamma(path):
    """Saves `mlp(0)` as an older program would have, and returns its tensors."""
    old = dict(mlp(0).state_dict())
    old["2.gamma"] = old.pop("2.weight")
    sk.save({"model": old}, path)
    return dict(mlp(0).state_dict())


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_hook_renames_a_key(path, device):
    wanted = with_gamma(path)
    with torch.device(device):
        model = mlp(1)
    with pytest.raises(sk.MismatchError, match=r"2\.weight"):
        sk.load({"model": model}, path)
    model[2].register_load_state_dict_pre_hook(rename_gamma)
    weight = model[2].weight
    report = sk.load({"model": model}, path)
    assert (report.missing, report.unexpected, model[2].weight is weight) == ([], [], True)
    assert_same(dict(model.state_dict()), wanted)


def test_a_key_that_the_hook_does_not_supply_is_still_missing(path):
    sk.save({"model": {k: v for k, v in mlp().state_dict().items() if k != "2.weight"}}, path)
    model = mlp(1)
    model[2].register_load_state_dict_pre_hook(rename_gamma)
    with pytest.raises(sk.MismatchError, match=r"model\.2\.weight"):
        sk.load({"model": model}, path)
    assert sk.load({"model": model}, path, strict=False).missing == ["model.2.weight"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("names", [["0.weight"], ["1.weight"], ["0.weight", "1.weight"]])
def test_a_hook_above_one_name_of_a_tied_weight(path, names, device):
    sk.save(dict.fromkeys(names, counting(2, 2)), path)
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False, device=device) for _ in range(2)))
    model[1].weight = model[0].weight
    model[0].register_load_state_dict_pre_hook(rename_gamma)
    sk.load(model, path)
    assert model[1].weight is model[0].weight
    assert_same(model[0].weight.detach(), counting(2, 2))


def test_a_post_hook_forgives_keys(path):
    sk.save({"model": dict(mlp(0)[:1].state_dict(), old=counting(2))}, path)

    def forgive(_module, keys):
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()

    (model := mlp(1)).register_load_state_dict_post_hook(forgive)
    sk.load({"model": model}, path)
    assert_same(model[0].weight, mlp(0)[0].weight)
    assert_same(model[2].weight, mlp(1)[2].weight)


@pytest.mark.parametrize("make", [nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm])
def test_torchs_own_reparametrizations(path, make):
    source, model, wanted = (nn.Sequential(make(mlp(seed)[0])) for seed in range(3))
    sk.save(source, path)
    sk.load(model, path)
    assert_same(model.state_dict(), through_torch(source, wanted).state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_loads_into_the_new(path):
    source = nn.utils.weight_norm(mlp(0)[0])
    model, wanted = (nn.utils.parametrizations.weight_norm(mlp(1)[0]) for _ in range(2))
    sk.save(source, path)
    sk.load(model, path)
    assert_same(model.weight, through_torch(source, wanted).weight)


def fsdp1(model, **options):
    model[2] = FullyShardedDataParallel(model[2], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def fsdp2(model):
    return fully_shard(model, mesh=mesh(dist.get_world_size()))


SHARDINGS = {"fsdp1": fsdp1, "original": lambda m: fsdp1(m, use_orig_params=True), "fsdp2": fsdp2}


def assert_holds(model, wanted):
    whole = sk.gather(model)
    if whole is not None:
        assert_same(dict(whole), wanted)
    plain = mlp()
    plain.load_state_dict(wanted)
    with torch.no_grad():
        assert_same(model(counting(4, 5)), plain(counting(4, 5)))


@pytest.mark.parametrize("sharding", SHARDINGS)
@on_ranks(2)
def test_a_hook_within_a_sharded_model(path, sharding):
    wanted = with_gamma(path)
    (model := mlp(1))[2].register_load_state_dict_pre_hook(rename_gamma)
    sk.load({"model": (model := SHARDINGS[sharding](model))}, path)
    assert_holds(model, wanted)


@pytest.mark.parametrize("sharding", SHARDINGS)
@on_ranks(2)
def test_hooks_on_the_outer_wrapper(path, sharding):
    def double(_module, values, prefix, _metadata):
        values[prefix + "doubled"] = values.pop(prefix + "0.bias") * 2

    def halve(_module, values, prefix, *_):
        (key,) = (key for key in values if key.endswith("doubled"))
        values[key.replace("doubled", "0.bias")] = values.pop(key) / 2

    def make(seed):
        model = SHARDINGS[sharding](mlp(seed))
        model.register_state_dict_post_hook(double)
        model.register_load_state_dict_pre_hook(halve)
        return model

    sk.save(make(0), path)
    saved = sk.read(path)
    assert_same(saved["doubled"], mlp(0)[0].bias.detach() * 2)
    assert "0.bias" not in saved
    sk.load(model := make(1), path)
    with torch.no_grad():
        assert_same(model(counting(4, 5)), mlp(0)(counting(4, 5)))


@on_ranks(2)
def test_a_parameter_whose_data_was_replaced_under_fsdp1(path):
    model = fsdp1(mlp(0), use_orig_params=True)
    for parameter in model.parameters():
        parameter.data = parameter.data * 2
    sk.save(model, path)
    assert_same(dict(sk.read(path)), {k: v * 2 for k, v in mlp(0).state_dict().items()})
    for parameter in model.parameters():
        parameter.data = parameter.data * 0
    sk.load(model, path)
    assert_holds(model, {k: v * 2 for k, v in mlp(0).state_dict().items()})


def test_methods_that_are_replaced_on_the_instance(path):
    def patched(seed):
        model = mlp(seed)
        save, load = model.state_dict, model.load_state_dict
        model.state_dict = lambda: {f"x.{key}": -value for key, value in save().items()}
        model.load_state_dict = lambda given: load({k[2:]: -v for k, v in given.items()})
        return model

    sk.save({"model": patched(0)}, path)
    assert_same(sk.read(path)["model"]["x.0.bias"], -mlp(0)[0].bias.detach())
    sk.load({"model": (model := patched(1))}, path)
    assert_same(list(model.parameters()), list(mlp(0).parameters()))


class Counting(nn.Linear):
    count = 0

    def state_dict(self, *args, prefix="", **options):
        own = super().state_dict(*args, prefix=prefix, **options)
        own[f"{prefix}count"] = self.count
        return own

    def load_state_dict(self, state):
        self.count = state.pop("count")
        return super().load_state_dict(state)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, nn.Sequential])
def test_the_overrides_of_a_module_within_another(path, wrap):
    (saved := Counting(2, 2)).count = 5
    sk.save(wrap(saved), path)
    if wrap is nn.Sequential:
        # torch never calls a child's load_state_dict, and refuses the key too.
        with pytest.raises(sk.MismatchError, match=r"0\.count"):
            sk.load(wrap(Counting(2, 2)), path)
    else:
        sk.load(wrap(model := Counting(2, 2)), path)
        assert model.count == 5


def test_a_state_dict_hook_gets_tensors_that_need_no_gradient(path):
    model = mlp()
    model[0].register_state_dict_post_hook(
        lambda _, values, prefix, __: values.update(copy=values[prefix + "bias"].numpy())
    )
    sk.save(model, path)
    assert sk.read(path)["copy"].tolist() == model[0].bias.tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_with_a_scripted_part(path):
    def make(seed):
        model = nn.Sequential(torch.jit.script(mlp(seed)), torch.jit.script(nn.BatchNorm1d(3)))
        model.register_load_state_dict_pre_hook(rename_gamma)
        return model

    sk.save(saved := make(0), path)
    for model in make(1), torch.jit.script(make(1)):
        sk.load(model, path)
        assert_same(model.state_dict(), saved.state_dict())


def test_a_hook_that_takes_another_shape(path):
    def squeeze(_module, values, prefix, *_):
        values[prefix + "weight"] = values[prefix + "weight"].flatten(1)

    sk.save(convolution := nn.Conv2d(3, 2, 1), path)
    (model := nn.Linear(3, 2)).register_load_state_dict_pre_hook(squeeze)
    sk.load(model, path)
    assert_same(model.weight.detach(), convolution.weight.detach().flatten(1))
    (model := nn.Linear(4, 2)).register_load_state_dict_pre_hook(squeeze)
    with pytest.raises(sk.MismatchError, match="size mismatch for weight"):
        sk.load(model, path)


def test_without_hooks_tensors_are_filled_in_place_and_no_copy_is_made(path):
    sk.save(mlp(0), path)
    model = mlp(1)
    with torch.profiler.profile() as profile:
        sk.load(model, path)
    assert not {"aten::copy_", "aten::empty"} & {event.name for event in profile.events()}
    assert_same(model.state_dict(), mlp(0).state_dict())

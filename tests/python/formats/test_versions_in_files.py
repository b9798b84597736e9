"""The versions of modules, `state_dict()._metadata`, in other tools' files. torch is the oracle."""

import collections
import json

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from checks import assert_same, counting

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMATS = ["native", "torch", "safetensors", "dcp"]


class Scale(torch.nn.Module):
    """Version 1 stored half of its weight."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(2))

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.seen = metadata.get("version")
        if self.seen != 2:
            state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class OldScale(Scale):
    _version = 1


def net(seed, scale=Scale):
    torch.manual_seed(seed)
    body = torch.nn.Sequential(scale(), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    normed = torch.nn.utils.spectral_norm(torch.nn.Linear(2, 2))
    return torch.nn.ModuleDict({"body": body, "normed": normed})


def assert_loads_as_torch_does(path, state_dict, part="", **options):
    wanted, got = (net(seed).get_submodule(part) for seed in (1, 2))
    wanted.load_state_dict(state_dict)
    sk.load(got, path, **options)
    assert_same(got.state_dict(), wanted.state_dict())
    seen = [[m.seen for m in model.modules() if isinstance(m, Scale)] for model in (got, wanted)]
    assert seen[0] == seen[1]


@pytest.mark.parametrize("scale", [Scale, OldScale])
@pytest.mark.parametrize("format", FORMATS)
def test_versions_survive_a_conversion_and_the_way_back(tmp_path, format, scale):
    saved = net(0, scale).state_dict()
    torch.save({"model": saved}, source := tmp_path / "source.pt")
    assert_loads_as_torch_does(source, saved, prefix="model")
    sk.convert(source, converted := tmp_path / "converted", format=format)
    assert_loads_as_torch_does(converted, saved, prefix="model")

    sk.convert(converted, back := tmp_path / "back.pt", prefix="model")
    again = torch.load(back, weights_only=True)
    assert type(again) is collections.OrderedDict
    assert dict(again._metadata) == dict(saved._metadata)
    assert_same(again, saved)


@pytest.mark.parametrize("scale", [Scale, OldScale])
def test_an_export_of_a_live_model_has_its_metadata(path, scale):
    model = net(0, scale)
    sk.export({"model": model, "other": {"w": counting(2)}}, path, format="torch")
    exported = torch.load(path, weights_only=True, mmap=True)
    assert dict(exported["model"]._metadata) == dict(model.state_dict()._metadata)
    assert [type(exported), type(exported["other"])] == [dict, dict]


@pytest.mark.parametrize("scale", [Scale, OldScale])
@pytest.mark.parametrize("format", FORMATS)
def test_a_module_keeps_its_version_outside_its_model(tmp_path, format, scale):
    model = net(0, scale)
    sk.save({"model": model}, source := tmp_path / "source")
    sk.convert(source, part := tmp_path / "part", format=format, prefix="model.body.0")
    assert_loads_as_torch_does(part, model["body"][0].state_dict(), "body.0")
    rename = {"model.body": "encoder"}
    sk.convert(source, moved := tmp_path / "moved", format=format, rename=rename)
    assert_loads_as_torch_does(moved, model["body"].state_dict(), "body", prefix="encoder")


def test_a_wrappers_name_is_taken_off_the_metadata(tmp_path):
    model = net(0)
    torch.save(torch.nn.ModuleDict({"module": model}).state_dict(), source := tmp_path / "a.pt")
    sk.convert(source, target := tmp_path / "b.pt", rename={"module": ""})
    assert dict(torch.load(target)._metadata) == dict(model.state_dict()._metadata)


def test_a_part_that_is_left_out_leaves_no_metadata(tmp_path):
    sk.save({"model": net(0), "w": counting(2)}, source := tmp_path / "source")
    sk.convert(source, target := tmp_path / "b.pt", drop=["model.**"])
    assert repr(torch.load(target)) == repr({"w": counting(2)})


@pytest.mark.parametrize("how", ["dict", "safetensors", "merged"])
def test_a_file_without_versions_is_migrated_as_in_torch(path, how):
    saved = dict(net(0)["body"].state_dict())
    del saved["1.num_batches_tracked"]
    if how == "merged":
        saved, rest = torch.nn.Sequential().state_dict(), saved
        saved.update(rest)
    (safetensors.torch.save_file if how == "safetensors" else torch.save)(saved, path)
    assert_loads_as_torch_does(path, saved, "body")


def test_a_dcp_folder_has_the_live_versions_even_beside_a_state_dict(path):
    saved = net(0).state_dict()
    dcp.save({"model": saved}, checkpoint_id=path)
    torch.save(net(0, OldScale).state_dict(), path / "ema.pt")
    assert_loads_as_torch_does(path, saved, prefix="model")
    assert_loads_as_torch_does(path, torch.load(path / "ema.pt"), prefix="ema")


def test_stock_readers_ignore_the_versions(tmp_path):
    model = net(0)
    sk.export(model, file := tmp_path / "a.safetensors")
    assert_same(safetensors.torch.load_file(file), dict(model.state_dict()))
    sk.export(model, folder := tmp_path / "b", format="dcp")
    dcp.load(template := net(1).state_dict(), checkpoint_id=folder)
    assert_same(template, model.state_dict())


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"": 1, "0": "?", "1": "CAE="})])
def test_versions_that_cannot_be_read_count_as_none(path, text):
    saved = dict(net(0)["body"].state_dict())
    safetensors.torch.save_file(saved, path, metadata={"shardkeep_versions": text})
    assert_loads_as_torch_does(path, saved, "body")

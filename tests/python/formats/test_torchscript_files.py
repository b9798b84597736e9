"""Reads the archives of torch.jit.save. tests/dcp/torch/ has those that LibTorch writes."""

import zipfile

import pytest
import torch
from checks import assert_same, counting
from torch import nn

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit\.\w+` is deprecated")


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 3))
        self.layers[2].weight = self.layers[0].weight
        self.layers(torch.randn(4, 3))
        self.offset = counting(3) + seed
        self.sizes = [1, 2]
        self.rates = {"a": 0.5}

    def forward(self, x):
        return self.layers(x) + self.offset


def trace(model):
    return torch.jit.trace(model.eval(), torch.ones(2, 3))


@pytest.mark.parametrize("compiler", [torch.jit.script, trace])
def test_an_archive_loads_into_the_eager_model(path, compiler):
    compiler(model := Net(0)).save(path)
    sk.load(new := Net(1), path)
    assert_same(new.state_dict(), model.state_dict())
    assert sk.verify(path).damage == []


def test_other_attributes_are_a_part_beside_the_state_dict(path):
    torch.jit.script(model := Net(0)).save(path)
    tree = sk.read(path)
    others = {"offset": model.offset, "sizes": [1, 2], "rates": {"a": 0.5}}
    assert_same(tree, {**model.state_dict(), "torchscript": {"attributes": others}})
    assert tree["layers.2.weight"] is tree["layers.0.weight"]


def test_constants_are_not_taken_for_the_parameters_with_the_same_numbers(path):
    trace(model := Net(5)).save(path)
    others = {"constants": {"c0": model.offset}}
    assert_same(sk.read(path), {**model.state_dict(), "torchscript": others})


def test_a_frozen_model_has_only_constants(path):
    torch.jit.freeze(torch.jit.script(model := nn.Linear(2, 3).eval())).save(path)
    constants = {"c0": model.weight, "c1": model.bias}
    assert_same(sk.read(path), {"torchscript": {"constants": constants}})


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = counting(2)

    @torch.jit.export
    def __getstate__(self) -> tuple[torch.Tensor, bool]:
        return self.weight * 2, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, bool]) -> None:
        raise RuntimeError("the archive's code has run")

    def forward(self, x):
        return x + self.weight


def test_no_code_runs(path):
    torch.jit.script(nn.Sequential(Packed())).save(path)
    with pytest.raises(torch.jit.Error, match="code has run"):
        torch.jit.load(path)
    assert_same(sk.read(path), {"0": (counting(2) * 2, True)})


def test_an_archive_without_its_declarations_is_damaged(path, tmp_path):
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "whole")
    with zipfile.ZipFile(tmp_path / "whole") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if "/code/" not in name:
                new.writestr(name, old.read(name))
    with pytest.raises(sk.CorruptError, match=r"lacks 'code/.*linear"):
        sk.read(path)

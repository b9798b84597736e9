"""Sparse and quantized tensors, and casts that would destroy values."""

import collections

import pytest
import torch
from checks import assert_same, counting
from torch import nn

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse", "ignore:.*quantiz", "ignore:TypedStorage", "ignore::DeprecationWarning"
)

MAKERS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda dense: dense.to_sparse_bsr((2, 2)),
    "per tensor": lambda dense: torch.quantize_per_tensor(dense, dense.max() / 99, 3, torch.qint8),
    "per channel": lambda dense: torch.quantize_per_channel(
        dense, dense.amax(1).double() / 99, torch.arange(4), 0, torch.quint8
    ),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_tensor_comes_back_in_its_own_form(path, kind):
    saved = MAKERS[kind](counting(4, 4) % 3)
    sk.save({"w": saved}, path)
    sk.load(blank := {"w": None}, path)
    sk.load({"w": (live := MAKERS[kind](torch.eye(4)))}, path)
    for got in sk.read(path)["w"], blank["w"], live:
        assert repr(got) == repr(saved)


def test_a_sparse_buffer(path):
    def make(dense):
        (model := nn.Linear(2, 2)).register_buffer("graph", dense.to_sparse())
        return model

    sk.save(saved := make(counting(3, 3)), path)
    sk.load(model := make(torch.eye(3)), path)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_dynamically_quantized_model(path):
    def make(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(5, 3)))

    sk.save(saved := make(0), path)
    sk.load(model := make(1), path)
    assert_same(model(counting(4, 5)), saved(counting(4, 5)))


def test_a_deque_of_tensors(path):
    sk.save({"recent": (saved := collections.deque([counting(1), counting(2)], 3))}, path)
    sk.load(state := {"recent": collections.deque([counting(5)], 3)}, path)
    assert repr(state["recent"]) == repr(saved)


def test_tensors_under_other_keys_than_strings_and_integers(path):
    sk.save({"by": (saved := {0.9: counting(2), (1, 2): [counting(3)], None: 1})}, path)
    for template in None, {0.5: counting(1)}:
        sk.load(state := {"by": template}, path)
        assert_same(state["by"], saved)


@pytest.mark.parametrize("hold", [lambda part: {0.5: part}, lambda part: collections.deque([part])])
def test_a_shard_that_no_load_could_find_is_refused(path, hold):
    with pytest.raises(sk.UnsupportedError, match=r"'held'.*in a list"):
        sk.save({"held": hold(sk.Sharded(counting(2), [2], [0]))}, path)


def test_a_cast_that_would_overflow_is_an_error(path):
    sk.save({"w": torch.tensor([1, 100000, float("inf")])}, path)
    with pytest.raises(sk.MismatchError, match=r"'w'.*float16"):
        sk.load({"w": torch.zeros(3, dtype=torch.float16)}, path)


def test_an_8_bit_weight_is_not_widened_without_its_scale(path):
    weight = counting(2, 2, dtype=torch.float8_e4m3fn)
    sk.save({"weight": weight, "weight_scale_inv": torch.tensor([[0.005]])}, path)
    with pytest.raises(sk.MismatchError, match="weight_scale_inv"):
        sk.load(nn.Linear(2, 2, bias=False, dtype=torch.bfloat16), path, strict=False)

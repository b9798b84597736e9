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


def linear(dtype, hooked):
    model = nn.Linear(2, 1, bias=False, dtype=dtype)
    if hooked:
        model.register_load_state_dict_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("hooked", [False, True])
def test_a_cast_that_would_overflow_is_an_error(path, hooked):
    sk.save({"weight": torch.tensor([[100000, float("inf")]])}, path)
    with pytest.raises(sk.MismatchError, match=r"'weight'.*float16"):
        sk.load(linear(torch.float16, hooked), path)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("saved", [torch.float64, torch.float32, torch.bfloat16])
def test_the_largest_number_of_a_type_stands_for_infinity(path, tmp_path, saved, hooked):
    sk.save({"weight": torch.tensor([[torch.finfo(saved).min, 0]], dtype=saved)}, path)
    sk.load(model := linear(torch.float16, hooked), path)
    sk.convert(path, tmp_path / "half.pt", dtype=torch.float16)
    for mask in model.weight, sk.read(tmp_path / "half.pt")["weight"]:
        assert mask.tolist() == [[-torch.inf, 0]]


@pytest.mark.parametrize("hooked", [False, True])
def test_an_8_bit_weight_is_not_widened_without_its_scale(path, hooked):
    weight = counting(1, 2, dtype=torch.float8_e4m3fn)
    sk.save({"weight": weight, "weight_scale_inv": torch.tensor([[0.005]])}, path)
    with pytest.raises(sk.MismatchError, match="weight_scale_inv"):
        sk.load(model := linear(torch.bfloat16, hooked), path, strict=False)
    if not hooked:
        model.register_buffer("weight_scale_inv", torch.ones(3))
        with pytest.raises(sk.MismatchError, match="weight_scale_inv"):
            sk.load(model, path, strict=False)


def test_a_hook_may_dequantize(path):
    def dequantize(_module, values, *_):
        values["weight"] = values["weight"].float() * values.pop("weight_scale_inv")

    weight = counting(1, 2, dtype=torch.float8_e4m3fn)
    sk.save({"weight": weight, "weight_scale_inv": torch.tensor(0.5)}, path)
    (model := linear(torch.bfloat16, False)).register_load_state_dict_pre_hook(dequantize)
    sk.load(model, path)
    assert model.weight.tolist() == [[0, 0.5]]

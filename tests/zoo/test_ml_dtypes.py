"""Without torch, `read` gives bfloat16 and the 8-bit floats as arrays of ml_dtypes."""

import numpy as np
import pytest
import torch
from checks import counting
from no_torch import ML_DTYPES, run_without_torch

import shardkeep as sk

pytestmark = pytest.mark.quick


def test_ml_dtypes_holds_the_small_floats(tmp_path):
    bits = counting(256, dtype=torch.uint8)
    names = [name for name in ML_DTYPES.split() if hasattr(torch, name)]
    state = {name: bits.clone().view(getattr(torch, name)) for name in names}
    sk.save(state, tmp_path / "small")
    got = run_without_torch(tmp_path, "result = sk.read('small')")
    for name, tensor in state.items():
        assert got[name].dtype.name == name
        np.testing.assert_array_equal(got[name].astype("f4"), tensor.float().numpy())

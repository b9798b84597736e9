"""A published model keeps every bit through two reshardings.

SHARDKEEP_TEST_MODEL names another model on the Hugging Face hub.
"""

import os

import pytest
from format_reader import Checkpoint, Tensor
from helpers import JOB, mpirun, shardkeep
from hub import weights_of
from safetensors import safe_open

MODEL = os.environ.get("SHARDKEEP_TEST_MODEL", "sentence-transformers/all-MiniLM-L6-v2")


@pytest.fixture
def original():
    return weights_of(MODEL)


@pytest.mark.parametrize("mode", ["auto", "exchange", "rank0"])
def test_resharding_keeps_every_bit(original, tmp_path, mode):
    rows, columns = tmp_path / "rows", tmp_path / "columns"
    mpirun(4, JOB, "reshard", original, rows, 0, mode)
    mpirun(3, JOB, "reshard", rows, columns, 1, mode)

    checkpoint = Checkpoint(columns)
    assert {rank for rank, _ in checkpoint.files} == {0, 1, 2}
    state = checkpoint.state()
    with safe_open(original, "numpy") as stock:
        assert sorted(state) == sorted(stock.keys())
        for key, tensor in state.items():
            assert tensor == Tensor.of(stock.get_tensor(key)), key

    for source in original, original.parent:
        assert shardkeep("diff", source, columns).stdout == (
            f"identical, {len(state)} keys in common\n"
        )

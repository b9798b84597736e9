"""torchao's quantized weights and low-bit optimizers, whose tensors are made of other tensors."""

from functools import partial

import pytest
import torch
from differential import MATCHED, check_alone, check_on_ranks
from torch import nn
from torchao import optim, quantization
from torchao.prototype.quantized_training.int8 import Int8WeightOnlyQuantizedTrainingConfig
from training import Training, cases

FROZEN = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8-groups": partial(
        quantization.Int8WeightOnlyConfig, granularity=quantization.PerGroup(32)
    ),
    "int8-activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "intx": quantization.IntxWeightOnlyConfig,
    "float8": quantization.Float8WeightOnlyConfig,
}
OPTIMIZERS = [name for name in optim.__all__ if name.startswith("Adam")]
# The state is quantized in blocks, for shards of at least 4,096 elements. Shards of 384 rows are
# whole blocks on 4 ranks and on 3, and those of 256 rows only on 4.
ROWS = {"AdamW8bit-uneven": 256}
NAMES = [*FROZEN, "int8-training", "int8-training-AdamW8bit", *OPTIMIZERS, *ROWS]
QUICK = ["int8", "float8", "int8-training", "AdamW8bit", "AdamW8bit-uneven"]


class Quantized(Training):
    width = 64

    def make_model(self):
        rows = ROWS.get(self.name, 384)
        model = nn.Sequential(nn.Linear(self.width, rows), nn.Tanh(), nn.Linear(rows, 7))
        if self.name in FROZEN:
            quantization.quantize_(model[0].requires_grad_(False), FROZEN[self.name]())
        elif self.name.startswith("int8-training"):
            quantization.quantize_(model[0], Int8WeightOnlyQuantizedTrainingConfig())
        return model

    def make_optimizer(self):
        name = next((part for part in self.name.split("-") if part in OPTIMIZERS), "_AdamW")
        return getattr(optim, name)(self.groups())


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_the_case_has_a_tensor_made_of_tensors(name):
    run = Quantized(name, 0)
    run.inputs = torch.ones(1, run.width)
    run.update()
    weight = run.model[0].weight
    tensor = run.optimizer.state[weight]["exp_avg"] if "Adam" in name else weight
    assert hasattr(tensor, "__tensor_flatten__")


@pytest.mark.parametrize("name", cases(NAMES, QUICK))
def test_in_one_process(jobs, count, tmp_path, name):
    outcome = check_alone(jobs, count, "torchao", partial(Quantized, name), tmp_path)
    assert outcome.kind == MATCHED, outcome.reason


@pytest.mark.parametrize("name", cases(NAMES, QUICK))
def test_under_fsdp2(jobs, count, tmp_path, name):
    check_on_ranks(jobs, count, "torchao", partial(Quantized, name), tmp_path)

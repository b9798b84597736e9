"""What the tests of the Python package share."""

import contextlib
import math
import os
import resource
import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from ranks import ENVIRONMENT, launcher

import shardkeep as sk


def counting(*shape, dtype=torch.float32):
    return torch.arange(math.prod(shape)).to(dtype).reshape(shape)


def assert_same(got, wanted, key=""):
    """Trees of dicts, lists and tuples, with tensors equal in every bit."""
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), key
        for name in wanted:
            assert_same(got[name], wanted[name], f"{key}.{name}")
    elif isinstance(wanted, list | tuple):
        assert_same(dict(enumerate(got)), dict(enumerate(wanted)), key)
    elif isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=lambda text: f"{key}: {text}")
    else:
        assert got == wanted, key


def warns_on_rank_0(match):
    if dist.is_initialized() and dist.get_rank() > 0:
        return contextlib.nullcontext()
    return pytest.warns(sk.CheckpointWarning, match=match)


@contextlib.contextmanager
def files_up_to(size):
    """A larger file fails as if the disk were full."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def mlp(seed=0, width=6):
    torch.manual_seed(seed)
    return torch.nn.Sequential(
        torch.nn.Linear(5, width), torch.nn.Tanh(), torch.nn.Linear(width, 3)
    )


def train(model, optimizer, steps=1):
    def loss():
        optimizer.zero_grad()
        value = model(counting(4, 5).sin().to(next(model.parameters()).dtype)).square().mean()
        value.backward()
        return value

    for _ in range(steps):
        optimizer.step(loss)


def run_program(folder, source, *args, ranks=None, under="torchrun", status=0, **environment):
    """Runs Python source, by itself or under a launcher. `torch`, `sk` and `sys` are imported."""
    program = folder / "program.py"
    program.write_text(
        "import sys\nimport torch\nimport shardkeep as sk\n" + textwrap.dedent(source)
    )
    start = [sys.executable] if ranks is None else launcher(under, ranks)
    result = subprocess.run(
        [*start, program, *map(str, args)],
        env=os.environ | ENVIRONMENT | environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result

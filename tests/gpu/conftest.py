"""The Python package on real GPUs. Every test here is skipped if torch sees none."""

import functools

import pytest
import torch
from ranks import Job


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")


@pytest.fixture(scope="session")
def jobs():
    """Gives the job of a size and a backend. Each must exit cleanly in the end."""
    made = []

    @functools.cache
    def job(size, backend="nccl"):
        made.append(Job(size, backend=backend))
        return made[-1]

    yield job
    assert [job.close() for job in made] == [0] * len(made)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"

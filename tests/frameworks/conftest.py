import functools
import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("migration")


def pytest_configure(config):
    """Ignores the frameworks' own warnings. Shardkeep's are still errors."""
    config.addinivalue_line("markers", "quick: runs in CI")
    config.addinivalue_line("filterwarnings", "ignore")
    config.addinivalue_line("filterwarnings", "error::shardkeep.CheckpointWarning")


@pytest.fixture(scope="session")
def jobs():
    """Gives the job of a size, on GPUs if there are any. Each must exit cleanly in the end."""
    import torch
    from ranks import Job

    made = []

    @functools.cache
    def job(size):
        made.append(Job(size, backend="nccl" if torch.cuda.is_available() else "gloo"))
        return made[-1]

    yield job
    assert [job.close() for job in made] == [0] * len(made)

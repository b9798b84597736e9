import functools

import pytest
from ranks import Job


@pytest.fixture(scope="session")
def jobs():
    """Gives the job of a size and a launcher. Each must exit cleanly in the end."""
    made = []

    @functools.cache
    def job(size, launcher="torchrun"):
        made.append(Job(size, launcher))
        return made[-1]

    yield job
    assert [job.close() for job in made] == [0] * len(made)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"

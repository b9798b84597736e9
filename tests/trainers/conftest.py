import os
import shutil
from dataclasses import replace

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
pytest.register_assert_rewrite("runs")


def pytest_configure(config):
    """Ignores the frameworks' own warnings. Any other, such as Shardkeep's, is still an error."""
    for rule in (
        "ignore:::lightning",
        "ignore:torch.distributed is disabled",
        "ignore:To get the last learning rate",
    ):
        config.addinivalue_line("filterwarnings", rule)


@pytest.fixture(scope="session")
def jobs():
    """Gives the job that `on_ranks(2)` asks for, which must exit cleanly in the end."""
    from ranks import Job

    job = Job(2)
    yield {2: job}.__getitem__
    assert job.close() == 0


@pytest.fixture
def run(original, tmp_path):
    """A copy of the module's run, which the test may damage."""
    root = shutil.copytree(original.root, tmp_path / "run", symlinks=True)
    return replace(original, root=root)

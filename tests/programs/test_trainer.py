"""The example trainer stops and resumes without a trace, on any number of ranks."""

import re
import shutil

import pytest
from format_reader import Checkpoint
from helpers import REPOSITORY, TRAIN, contents, flip, mpirun, shardkeep

TEXT = REPOSITORY / "docs" / "format.md"
HALF, END = 4, 8


def train(ranks, path, steps):
    """Returns the first line, and the losses, which are printed to their last bit."""
    out = mpirun(ranks, TRAIN, path, steps, TEXT).stdout
    return out.splitlines()[0], [float(loss) for loss in re.findall(r"loss (\S+)", out)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def uninterrupted(folder):
    start, losses = train(2, folder / "end", END)
    assert start == "starting at step 0 on 2 ranks"
    assert len(losses) == END
    return losses


@pytest.fixture(scope="module")
def half(folder):
    train(2, folder / "half", HALF)
    return folder / "half"


@pytest.fixture
def path(half, tmp_path):
    return shutil.copytree(half, tmp_path / "checkpoint")


def test_the_loss_goes_down(uninterrupted):
    assert uninterrupted[-1] < 0.8 * uninterrupted[0]


def test_resuming_on_the_same_ranks_is_exact(folder, uninterrupted, path):
    shardkeep("diff", folder / "end", path, status=1)
    assert train(2, path, END) == (f"resumed at step {HALF} on 2 ranks", uninterrupted[HALF:])
    assert "identical" in shardkeep("diff", folder / "end", path).stdout


@pytest.mark.parametrize("ranks", [1, 3])
def test_resuming_on_other_ranks(uninterrupted, half, path, ranks):
    assert train(ranks, path, HALF)[1] == []
    assert "identical" in shardkeep("diff", half, path).stdout
    assert Checkpoint(path).world_size == ranks
    assert Checkpoint(path).state() == Checkpoint(half).state()
    # Gradients are now added up in another order.
    assert train(ranks, path, END)[1] == pytest.approx(uninterrupted[HALF:], rel=1e-4)


def test_a_damaged_checkpoint_is_not_trained_over(path):
    shard = max(path.glob("*.shard"))
    flip(shard, 0)
    before = contents(path)
    assert f"{shard.name}' is damaged" in mpirun(2, TRAIN, path, END, TEXT, status=1).stderr
    assert contents(path) == before

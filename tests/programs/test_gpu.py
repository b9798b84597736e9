"""Real GPUs under mpirun. With two or more, NCCL is set up over MPI."""

import pytest
from helpers import JOB, REPOSITORY, TRAIN, figures, mpirun, outcomes, run, shardkeep

GPUS = figures(run(JOB, "gpus"), "gpus")[0]
pytestmark = pytest.mark.skipif(GPUS == 0, reason="there is no GPU")


@pytest.mark.parametrize("ranks", sorted({min(max(GPUS, 1), 4), min(GPUS, 4) + 1}))
def test_random_states_move_every_way(tmp_path, ranks):
    result = mpirun(ranks, JOB, "random-move", tmp_path, 25, "cuda")
    assert outcomes(result) == dict.fromkeys(range(ranks), "OK")


def test_the_trainer_resumes_on_gpus_if_libtorch_can_use_them(tmp_path):
    import torch

    def train(ranks, device, path, steps=4, **options):
        text = REPOSITORY / "README.md"
        return mpirun(ranks, TRAIN, "--device", device, path, steps, text, **options)

    if not torch.cuda.is_available():
        assert "LibTorch sees no GPU" in train(1, "cuda", tmp_path / "a", status=2).stderr
        return
    train(2, "cuda", tmp_path / "a")
    assert "resumed at step 4" in train(3, "cuda", tmp_path / "a", steps=6).stderr
    shardkeep("verify", tmp_path / "a")

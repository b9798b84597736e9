"""Real jobs with data-loader workers, pre-empted at random moments."""

import itertools
import os
import random
import time

import pytest
from preemption import Training

PREEMPTIONS = int(os.environ.get("SHARDKEEP_TEST_PREEMPTIONS", "20"))
LOADERS = [
    "-".join(words)
    for words in itertools.product(
        ["fork", "spawn", "forkserver"], ["before", "after"], ["persistent", "epoch"]
    )
]


@pytest.mark.parametrize("kind", ["torchrun", "mpirun"])
def test_each_preemption_leaves_its_save(tmp_path, kind):
    choices, root = random.Random(kind), tmp_path / "run"
    loaders = itertools.cycle(choices.sample(LOADERS, len(LOADERS)))
    saved = 0
    for loader in itertools.islice(loaders, PREEMPTIONS):
        with Training(kind, 2, root, [loader]) as job:
            assert job.await_line("resumed") == saved
            # A worker that was already running is covered once it has done its queued tasks.
            for _ in range(5 if "before" in loader else 0):
                job.await_line("step")
            time.sleep(choices.uniform(0, 2) if "epoch" in loader else choices.uniform(0, 6))
            each_process = choices.random() < 0.3
            saved = job.preempt(each_process)
        print(f"{kind}, {loader}{', each process' if each_process else ''}: step {saved}")
    with Training(kind, 2, root, ["fork-after-epoch"]) as job:
        assert job.await_line("resumed") == saved

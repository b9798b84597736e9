"""Many more histories than CI plays, and real jobs that are killed while they save."""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from format_reader import read
from helpers import BIN, JOB, MPIRUN, children_of, counting, run, shardkeep
from ranks import ENVIRONMENT, launcher

HISTORIES = {
    "random histories*": 100_000,
    "a careless operator*": 100_000,
    "checkpoints that share*": 5000,
    "the local tier*": 5000,
}
KILLS = {"mpirun": 160, "torchrun": 40}


@pytest.mark.parametrize("test", HISTORIES)
def test_histories_agree_with_the_model(test):
    def play(first):
        seeds = f"SHARDKEEP_TEST_SEEDS={first} {first + 1000}"
        # Power cuts are simulated, so real syncs would only take time.
        program = ["env", seeds, "TMPDIR=/dev/shm", BIN / "shardkeep_crash_tests"]
        return run(*program, test, timeout=3600).stdout

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        assert all(
            "All tests passed" in out for out in pool.map(play, range(0, HISTORIES[test], 1000))
        )


def start(kind, ranks, root):
    command = [*launcher(kind, ranks), Path(__file__).with_name("endless.py"), root]
    if kind == "mpirun":
        command = [*MPIRUN, "-n", str(ranks), JOB, "endless", root]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, text=True, **streams)


def is_running(pid):
    """The main thread may be a zombie while others are still in a system call."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status


def kill_while_it_saves(job, choices):
    """Kills one rank, or all and their launcher. Returns what the job printed."""
    printed = ""
    while "resumed" not in printed:
        printed += (line := job.stdout.readline())
        assert line, printed
    ranks = children_of(job.pid)
    time.sleep(choices.uniform(0, 0.1))
    whole = choices.random() < 0.5
    for rank in ranks if whole else [choices.choice(ranks)]:
        # The launcher may have ended the rank already.
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank, signal.SIGKILL)
    if whole:
        job.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline, "a rank outlives its job"
        time.sleep(0.01)
    return printed + job.stdout.read()


def test_killed_jobs_lose_nothing_that_they_have_committed(tmp_path):
    choices, root = random.Random(1), tmp_path / "run"
    kinds = list(collections.Counter(KILLS).elements())
    choices.shuffle(kinds)
    newest = interrupted = 0
    for kind in kinds:
        with start(kind, choices.randint(1, 4 if kind == "mpirun" else 2), root) as job:
            printed = kill_while_it_saves(job, choices)
        assert set(re.findall(r"resumed (\d+)", printed)) == {str(newest)}, printed
        promised = max(map(int, itertools.chain([newest], re.findall(r"committed (\d+)", printed))))

        listed = json.loads(shardkeep("ls", root, "--json").stdout) if root.exists() else []
        kept = [entry for entry in listed if entry["condition"] != "unfinished"]
        interrupted += len(kept) < len(listed)
        for entry in kept:
            assert read(root / entry["name"]) == {"w": counting(1 << 18, base=entry["step"])}
        newest = kept[-1]["step"] if kept else 0
        # The job may have died between a commit and reporting it.
        assert newest - promised in (0, 1), printed
    print(f"{len(kinds)} kills, {interrupted} of which left an unfinished save, in {newest} steps")
    assert interrupted > len(kinds) // 4
    assert len(listed) < 10

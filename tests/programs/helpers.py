"""Runs the programs under test, which are in $SHARDKEEP_BUILD/bin."""

import math
import os
import re
import subprocess
from pathlib import Path

import numpy as np
from format_reader import Tensor

REPOSITORY = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHARDKEEP_BUILD", REPOSITORY / "build")) / "bin"
SHARDKEEP = BIN / "shardkeep"
TRAIN = BIN / "shardkeep_train"
JOB = BIN / "shardkeep_test_job"

MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,sm"]
ALLOW_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def run(*args, status=0, timeout=300, **options):
    """Runs a program and checks its exit status, unless `status` is None."""
    command = [str(arg) for arg in args]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, encoding="utf-8", env=os.environ | ALLOW_ROOT, **(streams | options)
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # Killing mpirun outright would leave its ranks behind.
            process.terminate()
            raise
    assert status in (None, process.returncode), f"{' '.join(command)}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def mpirun(ranks, *args, **options):
    return run(*MPIRUN, "-n", ranks, *args, **options)


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def outcomes(result):
    """Returns the outcome that each rank printed, by rank. A rank that died early is left out."""
    return {int(rank): text for rank, text in re.findall(r"^rank (\d+): (.*)", result.stdout, re.M)}


def figures(result, label):
    """The numbers that ranks printed as "LABEL RANK NUMBER"."""
    found = re.findall(rf"^{label} (\d+) (-?\d+)$", result.stdout, re.M)
    return {int(rank): int(number) for rank, number in found}


def shardkeep(*args, **options):
    return run(SHARDKEEP, *args, **options)


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.S)


def flip(path, offset):
    """Changes one bit of a file."""
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def counting(*shape, base=0):
    """The float32 tensor that holds `base`, `base` + 1, ..."""
    return Tensor.of(np.arange(base, base + math.prod(shape), dtype=np.float32).reshape(shape))


def pieces(checkpoint, key):
    """The (rank, box) pairs of a tensor at the top of the tree."""
    return checkpoint.pieces([entry.path for entry in checkpoint.entries].index([(dict, key)]))

"""Tells from the environment what started this process. `__main__.py` asks, before any import."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    launcher: str
    rank: int
    size: int


# Each launcher's variables for the rank and the number of ranks. The first match wins, since srun
# often starts one of the other launchers.
_VARIABLES = [
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]


def find_launch() -> Launch:
    for launcher, *names in _VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit() and int(size) > 1:
            return Launch(launcher, int(rank), int(size))
    return Launch("none", 0, 1)

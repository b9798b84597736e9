"""A user's virtual environment, which gets nothing of the development environment."""

import os
import shutil
import subprocess
from pathlib import Path

from helpers import ALLOW_ROOT

SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/bin:/usr/bin:/bin"
DROPPED = (
    "PYTHONDONTWRITEBYTECODE",
    "CC",
    "CXX",
    "CMAKE_PREFIX_PATH",
    "CONDA_PREFIX",
    "PYTHONPATH",
    "MKL_INTERFACE_LAYER",
)
INSTALL = ("pip", "install", "--no-cache-dir", "--force-reinstall", "--no-deps")
# Open MPI 4 has no other name than this for shared memory.
MPIRUN = ("mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader")


class Environment:
    def __init__(self, folder, *packages, python="/usr/bin/python3"):
        self.folder = folder
        shutil.copy(Path(__file__).with_name("job.py"), folder)
        self.variables = {k: v for k, v in os.environ.items() if k not in DROPPED} | ALLOW_ROOT
        self.variables |= {"PATH": f"{folder}/venv/bin:{SYSTEM_PATH}", "GLOO_SOCKET_IFNAME": "lo"}
        self.run(python, "-m", "venv", "venv")
        self.run("pip", "install", "--no-compile", "typing-extensions", *packages)

    def run(self, *command, fails=False):
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3000,
        )
        assert (result.returncode != 0) == fails, result.stdout
        return result.stdout

    def save_on_2_ranks_and_load_on_3(self, path="checkpoint"):
        torchrun = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node")
        self.run(*torchrun, 2, "job.py", "save", path)
        assert "loaded" in self.run(*torchrun, 3, "job.py", "load", path)
        assert "loaded" in self.run(*MPIRUN, "-n", 3, "python", "job.py", "load", path)
        assert "ok" in self.run(*MPIRUN, "-n", 2, "shardkeep", "verify", path)

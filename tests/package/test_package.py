"""The package as a user gets it: pip's torch in a new virtual environment, and Debian's libraries.

It downloads torch and builds twice, so `./dev test package` alone runs it.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ALLOW_ROOT, REPOSITORY

# The user's programs get nothing of the development environment.
SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/bin:/usr/bin:/bin"
DROPPED = ("CC", "CXX", "CMAKE_PREFIX_PATH", "CONDA_PREFIX", "PYTHONPATH", "MKL_INTERFACE_LAYER")
INSTALL = (
    "pip",
    "install",
    "--no-build-isolation",
    "--no-cache-dir",
    "--force-reinstall",
    "--no-deps",
)
# Open MPI 4 has no other name than this for shared memory.
MPIRUN = ("mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader")

PROGRAM = """
import os, sys
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
import shardkeep as sk

def make(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(5, 7)
    if "RANK" in os.environ:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(5) * seed).sum().backward()
    optimizer.step()
    return {"model": model, "optim": optimizer}

if "RANK" in os.environ:
    dist.init_process_group("gloo")
if sys.argv[1] == "save":
    sk.async_save(make(1), "checkpoint", overwrite=True).result()
else:
    sk.load(state := make(2), "checkpoint", mode="exchange")
    got, wanted = sk.gather(state), sk.gather(make(1))
    if got is not None:
        for part in (lambda s: s["model"]), (lambda s: s["optim"]["state"]):
            torch.testing.assert_close(part(got), part(wanted))
        print("loaded")
if "RANK" in os.environ:
    dist.destroy_process_group()
"""


class Environment:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {k: v for k, v in os.environ.items() if k not in DROPPED} | ALLOW_ROOT
        self.variables |= {"PATH": f"{folder}/venv/bin:{SYSTEM_PATH}", "GLOO_SOCKET_IFNAME": "lo"}
        self.run("/usr/bin/python3", "-m", "venv", "venv")
        self.run("pip", "install", "torch", "scikit-build-core")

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


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    (folder / "program.py").write_text(PROGRAM)
    yield Environment(folder)
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["checkout", "wheel", "git"])
def test_it_installs_saves_on_2_ranks_and_loads_on_3(user, source):
    # The builds from the checkout and of the wheel share their object files.
    reuse = f"--config-settings=build-dir={user.folder}/build"
    if source == "checkout":
        user.run(*INSTALL, reuse, REPOSITORY)
    elif source == "wheel":
        user.run("pip", "wheel", "--no-build-isolation", "--no-deps", reuse, REPOSITORY)
        user.run(*INSTALL, *user.folder.glob("shardkeep-*.whl"))
    else:
        user.run(*INSTALL, f"git+{REPOSITORY.as_uri()}")
    torchrun = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node")
    user.run(*torchrun, 2, "program.py", "save")
    assert "loaded" in user.run(*torchrun, 3, "program.py", "load")
    assert "loaded" in user.run(*MPIRUN, "-n", 3, "python", "program.py", "load")
    assert "ok" in user.run("shardkeep", "verify", "checkpoint")


def test_it_links_the_systems_libraries_and_the_wheels_nccl(user):
    (extension,) = user.folder.glob("venv/lib/*/site-packages/shardkeep/_core*.so")
    linked = dict(re.findall(r"(lib\w+)\.so\S* => (\S+)", user.run("ldd", extension)))
    assert not [path for path in linked.values() if path.startswith((sys.prefix, "not"))]
    assert linked["libprotobuf"].startswith(("/lib/", "/usr/lib/"))
    if not shutil.which("nvcc", path=SYSTEM_PATH):
        pytest.skip("there is no CUDA toolkit, so the package is for the CPU")
    assert Path(linked["libnccl"]).resolve().is_relative_to(user.folder)


def test_another_torch_is_refused_at_import(user):
    program = "import torch; torch.__version__ = '1.0'; import shardkeep"
    assert "this is torch 1.0" in user.run("python", "-c", program, fails=True)


def test_a_build_that_cannot_work_says_what_to_do(user):
    hidden = "--config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_absl=ON"
    assert "apt install libabsl-dev" in user.run(*INSTALL, hidden, REPOSITORY, fails=True)
    isolated = user.run("pip", "install", "--no-deps", REPOSITORY, fails=True)
    assert "--no-build-isolation" in isolated

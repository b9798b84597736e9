"""The package as a user gets it: built with Debian's libraries, and run with pip's torch.

It downloads three versions of torch and builds three times, so `./dev test package` alone runs it.
"""

import os
import re
import shutil
import subprocess

import pytest
from helpers import ALLOW_ROOT, REPOSITORY

# The user's programs get nothing of the development environment.
SYSTEM_PATH = "/usr/local/cuda/bin:/usr/local/bin:/usr/bin:/bin"
DROPPED = ("CC", "CXX", "CMAKE_PREFIX_PATH", "CONDA_PREFIX", "PYTHONPATH", "MKL_INTERFACE_LAYER")
INSTALL = ("pip", "install", "--no-cache-dir", "--force-reinstall", "--no-deps")
# Open MPI 4 has no other name than this for shared memory.
MPIRUN = ("mpirun", "--oversubscribe", "--bind-to", "none", "--mca", "btl", "self,vader")

PROGRAM = """
import os, sys
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed._composable.fsdp import fully_shard
import shardkeep as sk

def make(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(5, 7)
    if "RANK" in os.environ:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    # The FSDP2 of torch 2.5 has no forward pass on CPUs.
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * seed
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
    def __init__(self, folder, *packages):
        self.folder = folder
        (folder / "program.py").write_text(PROGRAM)
        self.variables = {k: v for k, v in os.environ.items() if k not in DROPPED} | ALLOW_ROOT
        self.variables |= {"PATH": f"{folder}/venv/bin:{SYSTEM_PATH}", "GLOO_SOCKET_IFNAME": "lo"}
        self.run("/usr/bin/python3", "-m", "venv", "venv")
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


@pytest.fixture
def folder(tmp_path):
    """A folder that is removed after the test, since an environment with torch takes gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    """An environment without torch."""
    return Environment(tmp_path_factory.mktemp("builder"))


@pytest.fixture(scope="module")
def wheel(builder):
    builder.run("pip", "wheel", "--no-deps", REPOSITORY)
    (file,) = builder.folder.glob("shardkeep-*.whl")
    return file


def save_on_2_ranks_and_load_on_3(user):
    torchrun = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node")
    user.run(*torchrun, 2, "program.py", "save")
    assert "loaded" in user.run(*torchrun, 3, "program.py", "load")
    assert "loaded" in user.run(*MPIRUN, "-n", 3, "python", "program.py", "load")
    assert "ok" in user.run(*MPIRUN, "-n", 2, "shardkeep", "verify", "checkpoint")


@pytest.mark.parametrize("torch", ["torch==2.5.1", "torch==2.11.0", "torch"])
def test_one_wheel_serves_each_torch(wheel, folder, torch):
    save_on_2_ranks_and_load_on_3(Environment(folder, torch, "numpy", wheel))


def test_the_wheel_links_neither_torch_nor_cuda_nor_mpi(wheel, builder):
    builder.run(*INSTALL, wheel)
    (extension,) = builder.folder.glob("venv/lib/*/site-packages/shardkeep/_core*.so")
    for program in extension, builder.folder / "venv/bin/shardkeep":
        linked = dict(re.findall(r"(lib\w+)\.so\S* => (\S+)", builder.run("ldd", program)))
        assert all(path.startswith(("/lib/", "/usr/lib/")) for path in linked.values())
        assert "libprotobuf" in linked
        assert not {"libtorch_cpu", "libc10", "libcudart", "libnccl", "libmpi"} & linked.keys()
    program = "import shardkeep, sys; print(shardkeep.list_checkpoints(sys.argv[1])[0].step)"
    assert builder.run("python", "-c", program, REPOSITORY / "tests/frozen/format-1") == "7\n"


def test_it_installs_from_git(folder):
    save_on_2_ranks_and_load_on_3(Environment(folder, "torch", f"git+{REPOSITORY.as_uri()}"))


def test_it_installs_without_build_isolation(folder):
    user = Environment(folder, "torch", "scikit-build-core")
    user.run(*INSTALL, "--no-build-isolation", REPOSITORY)
    save_on_2_ranks_and_load_on_3(user)


def test_a_build_that_lacks_a_library_says_what_to_install(builder):
    hidden = "--config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_absl=ON"
    assert "apt install libabsl-dev" in builder.run(*INSTALL, hidden, REPOSITORY, fails=True)

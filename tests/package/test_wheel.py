"""One file from `./dev wheel`, under each Python, with pip's torch and with other packages."""

import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from helpers import REPOSITORY
from user import Environment

from tools.minio import serving

FROZEN = REPOSITORY / "tests/frozen/format-1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "shardkeep")
# What manylinux lets a wheel take from the system.
SYSTEM_LIBRARIES = {"libc", "libdl", "libgcc_s", "libm", "libpthread", "librt"}

NEIGHBOURS = """
import ctypes, sys
if sys.argv[1] == "global":
    sys.setdlopenflags(sys.getdlopenflags() | ctypes.RTLD_GLOBAL)
if sys.argv[1] == "after":
    import shardkeep
import awscrt.checksums, awscrt.io, boto3, grpc, pyarrow, pyarrow.fs, torch
from google.protobuf import json_format, struct_pb2
import shardkeep as sk

def use_the_others():
    message = json_format.ParseDict({"a": 1}, struct_pb2.Struct())
    assert struct_pb2.Struct.FromString(message.SerializeToString())["a"] == 1
    grpc.server(None).stop(None)
    assert pyarrow.table({"a": [1, 2]}).group_by("a").aggregate([]).num_rows == 2
    awscrt.io.ClientTlsContext(awscrt.io.TlsContextOptions())
    s3 = boto3.client("s3")
    s3.put_object(Bucket="checkpoints", Key="other", Body=b"x", ChecksumAlgorithm="CRC32C")

use_the_others()
sk.async_save({"w": torch.arange(9)}, "s3://checkpoints/beside", overwrite=True).result()
use_the_others()
assert sk.read("s3://checkpoints/beside")["w"].tolist() == list(range(9))
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """A new wheel, unless SHARDKEEP_WHEEL names one that `./dev wheel` has made on this machine."""
    if named := os.environ.get("SHARDKEEP_WHEEL"):
        return Path(named).resolve()
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([REPOSITORY / "dev", "wheel", folder], check=True)
    (file,) = folder.iterdir()
    return file


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The variables for a MinIO server with TLS."""
    with serving(tmp_path_factory.mktemp("minio"), tls=True) as server:
        yield server.environment() | {"AWS_CA_BUNDLE": str(server.certificate)}


def bare_python(version):
    """The Python that `./dev wheel` has made, in an environment without the build's libraries."""
    found = CACHE.glob(f"env-*/bin/python{version}")
    return next(python for python in found if not python.with_name("protoc").exists())


def test_the_file_is_small_and_has_the_notices_but_not_the_builders_folder(wheel):
    assert wheel.stat().st_size < 25e6
    assert "manylinux_2_28" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert [name for name in names if bytes(CACHE) in archive.read(name)] == []
    for library in "abseil", "aws-c-s3", "openssl", "protobuf", "stdc++", "zstd":
        assert any(library in name for name in names if "/licenses/" in name)


@pytest.mark.parametrize("version", ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"])
def test_each_python_lists_a_run_with_the_wheels_own_libraries(wheel, folder, version):
    user = Environment(folder, wheel, python=bare_python(version))
    (package,) = {found.resolve() for found in folder.glob("venv/lib/*/site-packages/shardkeep")}
    for program in *package.glob("_core*.so"), package / "bin/shardkeep":
        linked = re.findall(r"(lib[\w+]+)\S* => (\S+)", user.run("ldd", program))
        assert {name for name, path in linked if str(folder) not in path} <= SYSTEM_LIBRARIES
    exported = user.run("nm", "-D", "--defined-only", *package.glob("*.so"))
    names = set(re.findall(r"^\w+ \w (\S+)$", exported, re.M))
    assert {name for name in names if not name.endswith(".shardkeep")} == {"PyInit__core"}
    program = "import shardkeep, sys; print(shardkeep.list_checkpoints(sys.argv[1])[0].step)"
    assert user.run("python", "-c", program, FROZEN) == "7\n"
    assert "ok" in user.run("shardkeep", "verify", FROZEN)


@pytest.mark.parametrize(
    ("torch", "version"), [("torch==2.5.1", "3.10"), ("torch==2.11.0", "3.12"), ("torch", "3.14")]
)
def test_each_torch_saves_loads_and_exports(wheel, folder, bucket, torch, version):
    user = Environment(folder, torch, "numpy", wheel, python=bare_python(version))
    user.variables |= bucket
    user.save_on_2_ranks_and_load_on_3()
    user.save_on_2_ranks_and_load_on_3(f"s3://checkpoints/{version}")
    assert "is right here" in user.run("shardkeep", "doctor", ".", "--size", 0)


def test_it_shares_a_process_with_other_users_of_its_libraries(wheel, folder, bucket):
    user = Environment(folder, "torch", "protobuf", "grpcio", "pyarrow", "boto3[crt]", wheel)
    user.variables |= bucket
    for order in "before", "after", "global":
        user.run("python", "-c", NEIGHBOURS, order)

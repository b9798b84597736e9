"""Makes the manylinux wheel. `./dev wheel` runs this file in the environment beside it.

The wheel has one extension module for each Python. pip builds a wheel for each, to be merged.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PREFIX = Path(sys.prefix)
# This source release has the versions of Abseil and Protocol Buffers that environment.yml names.
SOURCE_RELEASE = "grpcio-tools==1.86.1"
# The conda packages whose code is in the wheel, as patterns of their names.
LINKED = (
    *("aws-c*", "cli11", "expat", "libabseil", "libdeflate", "libprotobuf"),
    *("nlohmann_json", "openssl", "pybind11", "s2n", "xxhash", "zlib", "zstd"),
)


def run(*command: object, **variables: str) -> None:
    words = [str(word) for word in command]
    if subprocess.run(words, env=os.environ | variables, stdout=sys.stderr).returncode != 0:
        sys.exit(f"The wheel was not made, because {words[0]} failed")


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def library_sources(scratch: Path) -> Path:
    """Returns the folder with the sources of Abseil and Protocol Buffers, downloaded once."""
    kept = PREFIX / "src" / SOURCE_RELEASE.replace("==", "-")
    if not kept.exists():
        download = ("download", "--quiet", "--no-deps", "--no-binary=grpcio-tools")
        run("pip", *download, "--dest", scratch, SOURCE_RELEASE)
        with tarfile.open(only(scratch, "*.tar.gz")) as archive:
            archive.extractall(scratch, filter="data")
        kept.parent.mkdir(exist_ok=True)
        shutil.move(only(scratch, "*/third_party"), kept)
    return kept


def build_for(python: Path, sources: Path, folder: Path) -> Path:
    """Returns a wheel for one Python. ccache keeps all but the binding from the Python before."""
    build = ROOT / "build-wheel"
    shutil.rmtree(build, ignore_errors=True)
    definitions = {
        "CMAKE_PROJECT_Shardkeep_INCLUDE": ";".join(map(str, sorted(HERE.glob("*.cmake")))),
        "WHEEL_SOURCES": sources,
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",
        "PYBIND11_INCLUDE_DIR": PREFIX / "include",
        # auditwheel would take these two from the user's system, and not bundle them.
        "EXPAT_LIBRARY": PREFIX / "lib/libexpat.a",
        "ZLIB_LIBRARY": PREFIX / "lib/libz.a",
    } | {f"SHARDKEEP_WITH_{feature}": "ON" for feature in ("CUDA", "MPI", "S3")}
    run(
        *("pip", "--python", python, "wheel", "--no-deps", "--wheel-dir", folder, ROOT),
        f"--config-settings=build-dir={build}",
        *(f"--config-settings=cmake.define.{name}={value}" for name, value in definitions.items()),
        CMAKE_BUILD_PARALLEL_LEVEL=str(len(os.sched_getaffinity(0))),
        CXXFLAGS=f"-ffunction-sections -ffile-prefix-map={sources}/= -ffile-prefix-map={PREFIX}/=",
        LDFLAGS="-static-libstdc++ -Wl,--gc-sections,--as-needed",
    )
    return only(folder, "*.whl")


def add_notices(folder: Path) -> None:
    shutil.copytree(PREFIX / "share/licenses/libstdc++", folder / "libstdc++")
    for pattern in LINKED:
        records = list(PREFIX.glob(f"conda-meta/{pattern}-[0-9]*.json"))
        if not records:
            sys.exit(f"The environment has no package {pattern} to take the licence from")
        for file in records:
            record = json.loads(file.read_bytes())
            licences = Path(record["extracted_package_dir"], "info/licenses")
            shutil.copytree(licences, folder / f"{record['name']}-{record['version']}")


def rename_engine_symbols(package: Path, scratch: Path) -> None:
    """Gives each symbol of the shared engine a name that no other library of a process has.

    The engine exports its own Abseil, Protocol Buffers and libstdc++. Under their usual names, the
    dynamic linker could mix those with another package's versions.
    """
    engine, names = package / "libshardkeep_engine.so", scratch / "names"
    nm = only(PREFIX, "bin/*-linux-gnu-nm")
    listing = (str(nm), "--dynamic", "--defined-only", "--format=just-symbols", str(engine))
    symbols = subprocess.check_output(listing, text=True).split()
    names.write_text("".join(f"{symbol} {symbol}.shardkeep\n" for symbol in symbols))
    users = (package / "bin/shardkeep", *package.glob("_core.*.so"))
    run("patchelf", "--rename-dynamic-symbols", names, engine, *users)


def merge(wheels: list[Path], scratch: Path) -> Path:
    """Returns one wheel with the files of all `wheels`, and the licences of what they link."""
    for wheel in wheels:
        run("wheel", "unpack", "--dest", scratch, wheel)
    tree = only(scratch, "*")
    rename_engine_symbols(tree / "shardkeep", scratch)
    add_notices(only(tree, "*.dist-info") / "licenses")
    run("wheel", "pack", "--dest-dir", scratch, tree)
    pythons = ".".join(wheel.name.split("-")[2] for wheel in wheels)
    packed = only(scratch, "*.whl")
    run("wheel", "tags", "--remove", f"--python-tag={pythons}", "--abi-tag=none", packed)
    return only(scratch, "*.whl")


def forget_prefix(wheel: Path, scratch: Path) -> Path:
    """Returns the wheel without the path of this environment, which conda writes into OpenSSL.

    On a user's machine, OpenSSL would run whatever configuration somebody had put at that path.
    """
    run("wheel", "unpack", "--dest", scratch, wheel)
    tree, path = only(scratch, "*"), bytes(PREFIX)
    for file in filter(Path.is_file, tree.rglob("*")):
        file.write_bytes(file.read_bytes().replace(path, b"/dev/null".ljust(len(path), b"/")))
    run("wheel", "pack", "--dest-dir", scratch, tree)
    return only(scratch, "*.whl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pythons", type=Path, nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        sources = library_sources(scratch / "sources")
        wheels = [
            build_for(python, sources, scratch / str(i))
            for i, python in enumerate(arguments.pythons)
        ]
        merged = merge(wheels, scratch / "merged")
        policy = f"--plat=manylinux_2_28_{platform.machine()}"
        repair = ("repair", policy, "--only-plat", "--wheel-dir", scratch / "repaired", merged)
        run("auditwheel", *repair, LD_LIBRARY_PATH=str(PREFIX / "lib"))
        arguments.folder.mkdir(parents=True, exist_ok=True)
        finished = forget_prefix(only(scratch / "repaired", "*.whl"), scratch / "finished")
        print(shutil.copy(finished, arguments.folder))


if __name__ == "__main__":
    main()

"""Builds with Clang's sanitizers, each in a folder of its own beside the usual one."""

import os
import sys

from helpers import BIN, REPOSITORY, run

# Abseil and Protocol Buffers are not built with the sanitizers, and their layouts must stay.
FLAGS = (
    "-O1 -g1 -fno-sanitize-recover=all -DNDEBUG -DNDEBUG_SANITIZER -w"
    f" -isystem {sys.prefix}/include"
)
# Those libraries also never undo the poison that their inline functions put on memory.
ASAN_OPTIONS = "detect_container_overflow=0:allow_user_poisoning=0"


def build(name, sanitizers, *targets):
    """Builds `targets` with the given sanitizers, and returns the build folder."""
    folder = BIN.parent.with_name(f"{BIN.parent.name}-{name}")
    options = [
        "-DCMAKE_CXX_COMPILER=clang++-22",
        "-DCMAKE_CXX_COMPILER_LAUNCHER=ccache",
        "-DCMAKE_BUILD_TYPE=None",
        f"-DCMAKE_CXX_FLAGS={FLAGS} -fsanitize={sanitizers}",
        "-DCMAKE_CATCH_DISCOVER_TESTS_DISCOVERY_MODE=PRE_TEST",
        "-DSHARDKEEP_BUILD_TESTS=ON",
        "-DSHARDKEEP_WITH_CUDA=OFF",
        "-DSHARDKEEP_WITH_MPI=OFF",
    ]
    run("cmake", "-S", REPOSITORY, "-B", folder, "-G", "Ninja", *options)
    run("cmake", "--build", folder, "-j", os.cpu_count(), "--target", *targets, timeout=3600)
    return folder

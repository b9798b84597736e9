"""An outside project builds the README's example against an installed Shardkeep."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(Trainer CXX)
add_executable(trainer trainer.cc)
"""

PROGRAM = """
#include <shardkeep/dcp/comm/mpi.h>
#include <torch/optim/adamw.h>
#include <torch/nn/module.h>
#include <iostream>
%s
int main() {
  torch::nn::Module model;
  model.register_parameter("w", torch::ones({4}));
  torch::optim::AdamW adamw(model.parameters());
  sk::Shardings shardings;
  const auto Train = [](int64_t step) { std::cout << step << " "; };
  const auto run = [&]() -> absl::Status { %s };
  return run().ok() ? 0 : 1;
}
"""


def snippet(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_readme_example_builds_and_resumes(tmp_path):
    prefix = tmp_path / "prefix"
    output("cmake", "--install", os.environ["SHARDKEEP_BUILD"], "--prefix", prefix)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT + snippet("docs/library.md", "cmake"))
    preamble, body = snippet("README.md", "cpp").split("\n\n", 1)
    (tmp_path / "trainer.cc").write_text(PROGRAM % (preamble, body))
    build = tmp_path / "build"
    output("cmake", "-S", tmp_path, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    subprocess.run(["cmake", "--build", build], check=True)

    assert output(build / "trainer", cwd=tmp_path).split() == list(map(str, range(1, 1001)))
    assert output(build / "trainer", cwd=tmp_path) == ""
    assert "ok" in output(prefix / "bin/shardkeep", "verify", tmp_path / "runs/first")

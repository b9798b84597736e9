"""An outside project builds the docs' examples against an installed Shardkeep."""

import os
import subprocess

from helpers import mpirun, snippets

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

#ifdef SHARDKEEP_WITH_CUDA
%s
absl::Status Lend(ncclComm_t nccl) { %s return lent; }
#else
absl::Status Lend(void*) { return {}; }
#endif
absl::Status Surgery(int rank, sk::State& state) { %s }
absl::Status Serve(int rank, const sk::State& trained, const sk::State& served) { %s }

// Ranks 0 to 5 train on ones, and 6 and 7 serve.
bool BetweenRanks() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const auto on = [](const torch::Tensor& local, const sk::Mesh& mesh) -> sk::State {
    return sk::Map{{"w", sk::DTensor(local, sk::Sharding::OnMesh({6}, mesh, {sk::Shard(0)}))}};
  };
  const torch::Tensor bias = torch::ones({2}), served = torch::zeros({3});
  sk::State state = sk::Map{{"model", sk::Map{{"head.bias", bias}}}};
  absl::Status status = Surgery(rank, state);
  status.Update(Serve(rank, on(torch::ones({1}), sk::Mesh::Line(6)),
                      on(served, sk::Mesh({2}, {6, 7}))));
  status.Update(Lend(nullptr));
  std::cout << status;
  return status.ok() && !bias.any().item<bool>() && served.all().item<bool>() == (rank >= 6);
}

int main(int argc, char**) {
  if (argc > 1) {
    MPI_Init(nullptr, nullptr);
    const bool right = BetweenRanks();
    MPI_Finalize();
    return right ? 0 : 1;
  }
  torch::nn::Module model;
  model.register_parameter("w", torch::ones({4}));
  torch::optim::AdamW adamw(model.parameters());
  sk::Shardings shardings;
  const auto Train = [](int64_t step) { std::cout << step << " "; };
  const auto run = [&]() -> absl::Status { %s };
  return run().ok() ? 0 : 1;
}
"""


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_the_examples_build_and_run(tmp_path):
    prefix = tmp_path / "prefix"
    output("cmake", "--install", os.environ["SHARDKEEP_BUILD"], "--prefix", prefix)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT + snippets("docs/cpp-tutorial.md", "cmake")[0])
    trainer, *between_ranks = snippets("docs/cpp-tutorial.md", "cpp")
    preamble, body = trainer.split("\n\n", 1)
    lending = snippets("docs/gpus.md", "cpp")[0].split("\n\n", 1)
    parts = (preamble, *lending, *between_ranks, body)
    (tmp_path / "trainer.cc").write_text(PROGRAM % parts)
    build = tmp_path / "build"
    output("cmake", "-S", tmp_path, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    subprocess.run(["cmake", "--build", build], check=True)

    assert output(build / "trainer", cwd=tmp_path).split() == list(map(str, range(1, 1001)))
    assert output(build / "trainer", cwd=tmp_path) == ""
    assert "ok" in output(prefix / "bin/shardkeep", "verify", tmp_path / "runs/first")
    assert mpirun(8, build / "trainer", "between").stdout == "OK" * 8

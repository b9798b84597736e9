// The fixture of the tests of the local tier: a run folder on a disk, and nodes on tmpfs.
#pragma once

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>

#include "shardkeep/base/status.h"
#include "shardkeep/storage/posix_store.h"
#include "support/cluster.h"

namespace shardkeep::testing {

using Catch::Matchers::ContainsSubstring;
using StepList = std::vector<int64_t>;

struct Cluster {
  Weights At(int64_t step) const {
    Weights weights({{"w", length}, {"b", 7}});
    for (auto& [key, numbers] : weights.tensors) {
      for (double& number : numbers) number += static_cast<double>(step);
    }
    return weights;
  }

  std::string Node(int node) const { return memory / ("nodes/" + std::to_string(node)); }
  void Wipe(int node) const { std::filesystem::remove_all(Node(node)); }

  // Returns the options `local` of ranks that run on these nodes.
  std::vector<Location> On(const std::vector<int>& nodes) const {
    std::filesystem::create_directories(memory / "nodes");
    std::vector<Location> locals;
    locals.reserve(nodes.size());
    for (const int node : nodes) locals.emplace_back(store, Node(node));
    return locals;
  }

  void SaveSteps(TierJob& job, int64_t first, int64_t last) const {
    for (int64_t step = first; step <= last; ++step) REQUIRE(Ok(job.Save(At(step), step)).local);
  }

  absl::StatusOr<ResumeResult> Resume(TierJob& job, const ResumeOptions& options = {}) const {
    return job.Resume([&](int64_t step) { return At(step); }, options);
  }

  // Ends `job`, and leaves every file as it is now, as if the job were killed. `before_end` is
  // called once the files have been noted.
  void Kill(std::optional<TierJob>& job, const std::function<void()>& before_end = [] {}) const {
    namespace fs = std::filesystem;
    const auto whole = fs::copy_options::recursive | fs::copy_options::copy_symlinks;
    const std::vector<std::string> folders = {root, memory / "nodes"};
    for (const std::string& folder : folders) {
      fs::create_directories(folder);
      fs::copy(folder, folder + ".kept", whole);
    }
    before_end();
    job.reset();
    for (const std::string& folder : folders) {
      fs::remove_all(folder);
      fs::rename(folder + ".kept", folder);
    }
  }

  // Plays a job on `nodes` that resumes, saves up to step `last`, and is killed.
  void RunAndDie(const std::vector<int>& nodes, int64_t last, const ResumeOptions& options = {},
                 int mirrors = 1) const {
    std::optional<TierJob> job;
    job.emplace(root, On(nodes), CheckpointerOptions{.durable_every = 5, .mirrors = mirrors});
    for (int64_t step = Ok(Resume(*job, options)).step + 1; step <= last; ++step) {
      SaveSteps(*job, step, step);
      RequireOk(job->Wait());
    }
    Kill(job);
  }

  // Returns the node's file of `step` that `rank` wrote.
  std::string FileOf(int node, int64_t step, int rank) const {
    for (const std::string& file : FilesUnder(Node(node))) {
      if (file.find("0000" + std::to_string(step) + "-") != std::string::npos &&
          file.ends_with("-0000" + std::to_string(rank) + "-0.shard"))
        return file;
    }
    FAIL("there is no such file");
    return "";
  }

  static void Damage(const std::string& file, int64_t offset) {
    std::string bytes = FileContents(file);
    bytes[offset < 0 ? std::ssize(bytes) + offset : offset] ^= 1;
    WriteContents(file, bytes);
  }

  TempFolder disk;
  TempFolder memory{"/dev/shm"};
  std::string root = disk / "run";
  // The store of the nodes' folders.
  std::shared_ptr<Store> store = MakePosixStore();
  int64_t length = 30'000;
};

}  // namespace shardkeep::testing

// Job runs a distributed job in one process, with a thread for each rank. The tests in tests/dcp
// and tests/crash use it to make collective calls.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardkeep/shardkeep.h"
#include "support/checks.h"
#include "support/tensors.h"

namespace shardkeep::testing {

// Catch2's assertions belong on the test's own thread, so the ranks only make calls and leave their
// results in the job's public fields.
class Job {
 public:
  // A function that returns the state of one rank.
  using Maker = std::function<State(int rank)>;

  explicit Job(int ranks) : comms_(Communicator::Threads(ranks)), saves(ranks), loads(ranks) {}

  // Runs `body` on every rank, requires that all ranks return the same status, and returns that
  // status.
  absl::Status Run(const std::function<absl::Status(int rank)>& body);

  // SaveOn and LoadOn make one rank's call, for use within Run. They use the job's communicator,
  // and collect warnings in `warned`. A load in mode kAuto takes the mode in $SHARDKEEP_TEST_MODE,
  // if that is set, so that the same tests can run in every load mode.
  absl::Status SaveOn(int rank, const State& state, const Location& location,
                      SaveOptions options = {});
  absl::Status LoadOn(int rank, State& state, const Location& location, LoadOptions options = {});

  // Saves make(rank) on every rank.
  absl::Status Save(const Location& location, const Maker& make, const SaveOptions& options = {});
  // Loads into make(rank) on every rank, and leaves the loaded states in `states`.
  absl::Status Load(const Location& location, const Maker& make, const LoadOptions& options = {});

  int size() const { return static_cast<int>(comms_.size()); }
  const std::shared_ptr<Communicator>& comm(int rank) const { return comms_[rank]; }
  // Returns, for each rank, the local elements of the tensor under `key` in `states`.
  std::vector<Numbers> Held(const Key& key) const;

 private:
  std::vector<std::shared_ptr<Communicator>> comms_;

 public:
  // By rank: the reports of the last save and load that succeeded, and the states of the last Load.
  std::vector<SaveReport> saves;
  std::vector<LoadReport> loads;
  std::vector<State> states;
  // The warnings of all saves and loads so far.
  std::vector<std::string> warned;
};

// Returns all elements of the tensor under `path` in the checkpoint at `location`.
Numbers Saved(const Location& location, const Path& path);

}  // namespace shardkeep::testing

template <>
struct Catch::StringMaker<shardkeep::State> {
  // NOLINTNEXTLINE(readability-identifier-naming): Catch2 names it.
  static std::string convert(const shardkeep::State& state) { return shardkeep::ToString(state); }
};

// A job whose ranks are threads.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardkeep/shardkeep.h"
#include "support/checks.h"
#include "support/tensors.h"

namespace shardkeep::testing {

// Assertions belong on the test's own thread, so ranks only make calls and leave results here.
class Job {
 public:
  using Maker = std::function<State(int rank)>;

  explicit Job(int ranks) : comms_(Communicator::Threads(ranks)), saves(ranks), loads(ranks) {}

  // Runs `body` on every rank, requires that all have the same outcome, and returns it.
  absl::Status Run(const std::function<absl::Status(int rank)>& body);

  // For use within Run: a call on one rank, with the job's communicator and quiet warnings. A load
  // without a mode takes the one in $SHARDKEEP_TEST_MODE, so that its rules are tested in all.
  absl::Status SaveOn(int rank, const State& state, const Location& location,
                      SaveOptions options = {});
  absl::Status LoadOn(int rank, State& state, const Location& location, LoadOptions options = {});

  absl::Status Save(const Location& location, const Maker& make, const SaveOptions& options = {});
  // The states are left in `states`.
  absl::Status Load(const Location& location, const Maker& make, const LoadOptions& options = {});

  int size() const { return static_cast<int>(comms_.size()); }
  const std::shared_ptr<Communicator>& comm(int rank) const { return comms_[rank]; }
  // The local elements under a key of each rank's state.
  std::vector<Numbers> Held(const Key& key) const;

 private:
  std::vector<std::shared_ptr<Communicator>> comms_;

 public:
  std::vector<SaveReport> saves;
  std::vector<LoadReport> loads;
  std::vector<State> states;
  // What the warning handlers were given.
  std::vector<std::string> warned;
};

// All elements of a saved tensor.
Numbers Saved(const Location& location, const Path& path);

}  // namespace shardkeep::testing

template <>
struct Catch::StringMaker<shardkeep::State> {
  // NOLINTNEXTLINE(readability-identifier-naming): Catch2 names it.
  static std::string convert(const shardkeep::State& state) { return shardkeep::ToString(state); }
};

#include "support/job.h"

#include <cstdlib>
#include <thread>

#include "shardkeep/base/status.h"

namespace shardkeep::testing {
namespace {

LoadMode UsualMode() {
  const char* name = std::getenv("SHARDKEEP_TEST_MODE");
  if (name == nullptr) return LoadMode::kAuto;
  if (const std::optional<LoadMode> mode = LoadModeNamed(name)) return *mode;
  throw std::invalid_argument("SHARDKEEP_TEST_MODE must be exchange or rank0");
}

}  // namespace

absl::Status Job::Run(const std::function<absl::Status(int)>& body) {
  std::vector<absl::Status> outcomes(comms_.size());
  {
    std::vector<std::jthread> threads;
    threads.reserve(comms_.size());
    for (int rank = 0; rank < std::ssize(comms_); ++rank) {
      threads.emplace_back([&, rank] { outcomes[rank] = Guarded([&] { return body(rank); }); });
    }
  }
  for (const absl::Status& outcome : outcomes)
    REQUIRE(outcome.ToString() == outcomes[0].ToString());
  return outcomes[0];
}

absl::Status Job::SaveOn(int rank, const State& state, const Location& location,
                         SaveOptions options) {
  options.comm = comms_[rank];
  options.run.on_warning = [&](const std::string& warning) { warned.push_back(warning); };
  SK_ASSIGN_OR_RETURN(saves[rank], shardkeep::Save(state, location, options));
  return absl::OkStatus();
}

absl::Status Job::LoadOn(int rank, State& state, const Location& location, LoadOptions options) {
  if (options.mode == LoadMode::kAuto) options.mode = UsualMode();
  options.comm = comms_[rank];
  options.run.on_warning = [&](const std::string& warning) { warned.push_back(warning); };
  SK_ASSIGN_OR_RETURN(loads[rank], shardkeep::Load(state, location, options));
  return absl::OkStatus();
}

absl::Status Job::Save(const Location& location, const Maker& make, const SaveOptions& options) {
  return Run([&](int rank) { return SaveOn(rank, make(rank), location, options); });
}

absl::Status Job::Load(const Location& location, const Maker& make, const LoadOptions& options) {
  states.assign(comms_.size(), State());
  return Run([&](int rank) { return LoadOn(rank, states[rank] = make(rank), location, options); });
}

std::vector<Numbers> Job::Held(const Key& key) const {
  std::vector<Numbers> held;
  held.reserve(states.size());
  for (const State& state : states) held.push_back(NumbersOf(*state.Find({key})));
  return held;
}

Numbers Saved(const Location& location, const Path& path) {
  const State state = Ok(Read(location));
  const State* tensor = state.Find(path);
  REQUIRE(tensor != nullptr);
  return NumbersOf(*tensor);
}

}  // namespace shardkeep::testing

#include "tier_probe.h"

#include <chrono>

#include "absl/strings/str_cat.h"
#include "require.h"

namespace shardkeep::bench {

std::string TierProbe::Run(const std::vector<std::string>& words) {
  const std::string& command = words.at(0);
  if (command == "open") {
    CheckpointerOptions options{.retention = {.keep_last = 1}, .quiet = true};
    options.run.on_warning = [](const std::string& /*warning*/) {};
    if (words.size() > 2) {
      options.local = absl::StrCat(words[2], "/", Require(Communicator::Default())->rank());
      options.durable_every = INT64_MAX;
    }
    run_.emplace(Require(Checkpointer::Open(words.at(1), options)));
  }
  if (!run_) throw std::runtime_error("no run is open");
  const auto start = std::chrono::steady_clock::now();
  const auto seconds = [&] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  if (command == "save") {
    const SaveHandle handle = Require(run_->Save(state_, ++step_));
    const double stall = seconds();
    Require(handle.Result());
    return absl::StrCat(stall, " ", seconds());
  }
  if (command == "resume") {
    const ResumeResult result = Require(run_->Resume(state_));
    return absl::StrCat(seconds(), " ", result.local ? "local" : "root");
  }
  if (command == "leave") run_.reset();
  return "";
}

}  // namespace shardkeep::bench

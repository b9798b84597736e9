// What a Checkpointer tells people: its log, its warnings and its trace file.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/checkpointer.h"

namespace shardkeep {

// Thread-safe. The caller's handlers are called one at a time.
class RunLog {
 public:
  // `options` must have a communicator, and outlive it.
  explicit RunLog(const CheckpointerOptions& options) : options_(options) {}

  // The options for calls, with warnings that pass through here.
  RunOptions run();

  // These two do nothing on other ranks than 0.
  void Log(const std::string& line);
  void Warn(const std::string& warning);

  // Runs one of the caller's callbacks that cannot fail the call.
  void Notify(const char* name, absl::FunctionRef<void()> callback);

  // On rank 0. Makes the trace file, unless there is one, which must be Shardkeep's.
  absl::Status OpenTrace();
  // Collective. Adds the ranks' phases to the trace, if there is one. A failure is a warning.
  void Trace(const std::shared_ptr<Communicator>& comm, const std::string& title,
             const Timing& timing);

 private:
  void WarnHere(const std::string& warning);
  absl::Status AddToTrace(const std::string& events);

  const CheckpointerOptions& options_;
  std::recursive_mutex mutex_;
};

// "1.4 GiB in 2.1 s (0.68 GiB/s)".
std::string Describe(const Timing& timing);

}  // namespace shardkeep

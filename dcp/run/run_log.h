// What a Checkpointer tells people: its log, its warnings and its trace file. The Checkpointer owns
// one RunLog, and lends it to each resume.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/checkpointer.h"

namespace shardkeep {

// Thread-safe. The handlers `on_log` and `on_warning` are called one at a time.
class RunLog {
 public:
  // `options.comm` must be set, and `options` must outlive the log.
  explicit RunLog(const CheckpointerOptions& options) : options_(options) {}

  // Returns the RunOptions for the Checkpointer's collective calls, whose warnings pass through
  // this log.
  RunOptions run();

  // Log and Warn pass a line to the user's handler, or print it if there is none. They do nothing
  // on ranks other than 0, and Log does nothing if the option `quiet` is set.
  void Log(const std::string& line);
  void Warn(const std::string& warning);

  // Runs a user's callback that is not allowed to fail the call. An exception becomes a warning
  // that has the callback's `name`.
  void Notify(const char* name, absl::FunctionRef<void()> callback);

  // Creates the trace file, if the options name one and it does not exist. Returns an error if an
  // existing file is not a trace of Shardkeep's. Call on rank 0 only.
  absl::Status OpenTrace();
  // Collective. Adds every rank's phases to the trace file, under `title`, if the options name such
  // a file. A failure is only a warning.
  void Trace(const std::shared_ptr<Communicator>& comm, const std::string& title,
             const Timing& timing);

 private:
  // Passes on a warning, whichever rank this is.
  void WarnHere(const std::string& warning);
  absl::Status AddToTrace(const std::string& events);

  const CheckpointerOptions& options_;
  std::recursive_mutex mutex_;
};

// Returns the bytes, time and speed of a call, such as "4.0 GiB in 2.000 s (2.0 GiB/s)".
std::string Describe(const Timing& timing);

}  // namespace shardkeep

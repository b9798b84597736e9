// The options and reports of the calls in checkpoint.h.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardkeep/dcp/comm/communicator.h"

namespace shardkeep {

// How long a rank waits for another before the call fails, everywhere, with DeadlineExceeded.
struct Deadlines {
  // For a rank to join the call, or to return from a Stateful's code.
  std::chrono::milliseconds absent = std::chrono::minutes(10);
  // For a heartbeat from a rank that has joined. Heartbeats go on during slow I/O.
  std::chrono::milliseconds silent = std::chrono::minutes(2);
  // For any of a rank's reads, writes or syncs to finish.
  std::chrono::milliseconds stalled = std::chrono::minutes(30);
};

// How a call runs. None of this changes what is saved or loaded, and ranks may differ in it.
struct RunOptions {
  // I/O threads on this rank, as far as `memory` has buffers for them.
  int threads = 8;
  // The most that this rank uses for buffers, in bytes: 4 MiB a thread, and at least 8 MiB.
  int64_t memory = int64_t{256} << 20;
  Deadlines deadlines;
  // Called on the caller's thread with this rank's bytes so far and in all. Must return quickly.
  std::function<void(int64_t done, int64_t total)> on_progress;
  // Called on rank 0 for each of a report's warnings. By default they go to standard error.
  std::function<void(const std::string& warning)> on_warning;
};

// How a save compares the copies of a tensor that several ranks hold without saying so.
enum class ReplicaCheck : uint8_t {
  // All of a tensor of up to 256 KiB, and 256 samples of 1 KiB of a larger one.
  kSampled,
  kWhole,
};

struct SaveOptions {
  // Replace the checkpoint at the path, which stays whole until the new one is.
  bool overwrite = false;
  ReplicaCheck replica_check = ReplicaCheck::kSampled;
  // Fail if copies differ, instead of storing them all with a warning.
  bool fail_on_differing = false;
  // A rank starts another file rather than pass this size. One tensor's shard is never split.
  int64_t max_file_size = int64_t{16} << 30;
  // Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// Keys are dotted names. Except for the bytes, a report is the same on every rank.
struct SaveReport {
  int64_t bytes_written = 0;
  // Keys whose copies differ between ranks.
  std::vector<std::string> differing;
  std::vector<std::string> warnings;
};

enum class Policy : uint8_t { kError, kReport };

struct LoadOptions {
  // Makes each of the three policies that is not given kError; otherwise they are kReport.
  bool strict = true;
  // A key that some rank wants and that was not saved. It keeps its value.
  std::optional<Policy> on_missing;
  // A key that was saved inside a stateful object and that no rank wants.
  std::optional<Policy> on_unexpected;
  // A key of another shape or kind, or of a dtype that cannot be cast. It keeps its value.
  std::optional<Policy> on_mismatch;
  // Load only what lies under this dotted name, as if it were the root.
  std::string prefix;
  // Dotted names {saved, wanted}, of keys or of subtrees, applied after `prefix`. The first that
  // matches a saved key counts. An empty name is the root.
  std::vector<std::pair<std::string, std::string>> rename;
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

struct Mismatch {
  std::string key;
  // Such as "float32 [4, 8]".
  std::string saved;
  std::string wanted;

  bool operator==(const Mismatch&) const = default;
};

struct LoadReport {
  int64_t bytes_read = 0;
  std::vector<std::string> missing;
  // Every saved key that no rank wants, inside a stateful object or not.
  std::vector<std::string> unexpected;
  std::vector<Mismatch> mismatched;
  // Tensors that were converted to another floating type.
  std::vector<Mismatch> cast;
  std::vector<std::string> warnings;
};

struct ReadOptions {
  // Dotted names of keys or of subtrees, each of which must exist. None means everything.
  std::vector<std::string> keys;
  RunOptions run;
};

}  // namespace shardkeep

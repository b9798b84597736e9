// The options and reports of the calls in checkpoint.h, async.h and transfer.h.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardkeep/dcp/communicator.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/planner/note.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// How long a rank waits for another before the call fails, everywhere, with DeadlineExceeded.
struct Timeouts {
  // For a rank to join the call, or to return from a Stateful's code.
  std::chrono::milliseconds absent = std::chrono::minutes(10);
  // For a heartbeat from a rank that has joined. Heartbeats go on during slow I/O.
  std::chrono::milliseconds silent = std::chrono::minutes(2);
  // For any of a rank's reads, writes, syncs or GPU copies to finish, and for any rank of the job
  // to make progress while one waits for a transfer.
  std::chrono::milliseconds stalled = std::chrono::minutes(30);
};

// How a call runs. None of this changes what is saved or loaded, and ranks may differ in it.
struct RunOptions {
  // Worker threads on this rank, as far as `memory` has buffers for them. By default 8, or 32 for
  // an object store, where each has one request under way.
  std::optional<int> threads;
  // The most that this rank uses for buffers, in bytes, on the host and again on a GPU. At least
  // 8 MiB. A call that passes data between ranks may need 16 MiB, and takes that regardless.
  int64_t memory = int64_t{256} << 20;
  // If any rank turns this off, CUDA tensors pass between ranks through host memory.
  bool use_nccl = true;
  Timeouts timeouts;
  // These two are called on the caller's thread, or by a background save on its own.
  // With this rank's bytes so far and in all. Must return quickly.
  std::function<void(int64_t done, int64_t total)> on_progress;
  // On rank 0, for each of a report's warnings. By default they go to standard error.
  std::function<void(const std::string& warning)> on_warning;
};

struct Phase {
  std::string name;
  std::chrono::system_clock::time_point start;
  double seconds = 0;
};

// The times are this rank's, and include waiting for the others.
struct Timing {
  // Of a save: wait (for the save before), capture, plan, stage (in the background only), write,
  // commit. Of a load: open, plan, read, apply.
  std::vector<Phase> phases;
  double seconds = 0;
  // How much of that the call itself took.
  double blocked_seconds = 0;
  // Written or read by all ranks together.
  int64_t job_bytes = 0;

  double bytes_per_second() const {
    return seconds > 0 ? static_cast<double>(job_bytes) / seconds : 0;
  }
};

// How a save compares the copies of a tensor that several ranks hold.
enum class ReplicaCheck : uint8_t {
  // All of a tensor of up to 256 KiB, and 256 samples of 1 KiB of a larger one. A difference
  // between the samples is missed, and one copy is then stored for all.
  kSampled,
  kWhole,
};

// What happens where copies of a tensor differ, and a rank cannot have its own. Declared replicas,
// a module's buffers and plain values take the lowest holder's copy in either case.
enum class OnDiffering : uint8_t { kError, kFirst };

struct SaveOptions {
  // Replace the checkpoint at the path, which stays whole until the new one is.
  bool overwrite = false;
  ReplicaCheck replica_check = ReplicaCheck::kWhole;
  // Fail if copies differ, instead of storing them all with a warning.
  bool fail_on_differing = false;
  // A rank starts another file rather than pass this size. One tensor's shard is never split.
  int64_t max_file_size = int64_t{16} << 30;
  // For SaveAsync: return before an optimizer's parameters and state are copied.
  bool deferred = false;
  // For SaveAsync: the most bytes of this rank's copy. What does not fit is written to storage
  // before the tensors are free.
  std::optional<int64_t> snapshot_memory;
  // Internal, for shardkeep.compat: also write the .metadata by which programs that were written
  // for DCP know a finished checkpoint.
  bool as_dcp = false;
  // Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// Keys are dotted names. Except for bytes and times, a report is the same on every rank.
struct SaveReport {
  // The checkpoint's folder.
  std::string path;
  // By this rank.
  int64_t bytes_written = 0;
  // Keys whose copies differ between ranks.
  std::vector<std::string> differing;
  std::vector<std::string> warnings;
  Timing timing;
};

enum class Policy : uint8_t { kError, kReport };

// Who reads what in a load.
enum class LoadMode : uint8_t {
  // kRank0 if only rank 0 sees the checkpoint. Otherwise kExchange if ranks would read much the
  // same uncached blocks, and else kDirect. docs/between-ranks.md has the rule.
  kAuto,
  // Each rank reads its own part.
  kDirect,
  // Each block is read once in the job, by a rank that wants it, and delivered to the others.
  kExchange,
  // Rank 0 reads and delivers everything. The other ranks' locations are not looked at.
  kRank0,
};

// "auto", "direct", "exchange" or "rank0".
std::string ToString(LoadMode mode);
std::optional<LoadMode> LoadModeNamed(std::string_view name);

// What becomes of the elements that a tensor has beyond the saved shape.
enum class Padding : uint8_t { kKeep, kZeros };

struct LoadOptions {
  // Makes each of the three policies that is not given kError; otherwise they are kReport.
  bool strict = true;
  // A key that some rank wants and that was not saved. It keeps its value.
  std::optional<Policy> on_missing;
  // A key that no rank wants, and that was saved inside a stateful object or, below the top level,
  // beside wanted tensors.
  std::optional<Policy> on_unexpected;
  // A key of another shape or kind, or of a dtype that cannot be cast. It keeps its value.
  std::optional<Policy> on_mismatch;
  LoadMode mode = LoadMode::kAuto;
  // Load only what lies under this dotted name, as if it were the root.
  std::string prefix;
  // Dotted names {saved, wanted}, of keys or of subtrees, applied after `prefix`. The first that
  // matches a saved key counts. An empty name is the root. A renamed key takes the place of one
  // that was saved under its new name, so {"ema", "model"} loads the EMA as the model.
  std::vector<std::pair<std::string, std::string>> rename;

  // The rest goes by the state's names, which saved keys have after those two. A pattern is a
  // dotted name with a shell's wildcards, where `*` matches dots too. It covers what lies under the
  // names that it matches.

  // Load only what lies under these dotted names. Empty means everything.
  std::vector<std::string> parts;
  // Patterns of keys to leave out. They keep their values, and are not missing or unexpected.
  std::vector<std::string> drop;
  // Whole tensors and plain values, by dotted name, to load in place of what was saved.
  Map overrides;
  // Accept shapes that differ only by trailing ones, such as [8, 4] and [8, 4, 1, 1].
  bool ignore_trailing_ones = false;
  // Patterns of tensors that may be longer or shorter than saved, in any dimension. Elements keep
  // their indices.
  std::vector<std::string> resize;
  Padding padding = Padding::kKeep;
  OnDiffering on_differing = OnDiffering::kError;

  // Internal, for the Python package. Called before anything changes, with each pickled or opaque
  // value that is wanted. An error refuses the load. Without it, opaque values are refused.
  std::function<absl::Status(const Typed& value)> vet;
  // Internal, for the Python package. Called last, on the caller's thread, when the state is whole.
  // An error fails the load on every rank.
  std::function<absl::Status(State& state)> on_loaded;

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

// Except for bytes and times, the same on every rank.
struct LoadReport {
  // If a Checkpointer saved what a Load read.
  std::optional<Label> label;
  // From storage, by this rank.
  int64_t bytes_read = 0;
  // The mode that a Load used.
  LoadMode mode = LoadMode::kAuto;
  std::vector<std::string> missing;
  // Every saved key that no rank wants, inside a stateful object or not.
  std::vector<std::string> unexpected;
  std::vector<Mismatch> mismatched;
  // Tensors that were converted to another floating type.
  std::vector<Mismatch> cast;
  // Tensors that were loaded into another shape.
  std::vector<Mismatch> resized;
  std::vector<std::string> warnings;
  // Of a Load.
  Timing timing;
};

struct GatherOptions {
  // As for a save.
  ReplicaCheck replica_check = ReplicaCheck::kWhole;
  bool fail_on_differing = false;
  OnDiffering on_differing = OnDiffering::kError;
  std::shared_ptr<Communicator> comm;
  RunOptions run;
  // Internal, for the Python package. If it is set, rank 0 gets the state's notes there.
  std::vector<Note>* notes = nullptr;
};

struct ReadOptions {
  // Dotted names of keys or of subtrees, each of which must exist. Empty means everything.
  std::vector<std::string> keys;
  RunOptions run;
  OnDiffering on_differing = OnDiffering::kError;
  // Internal, for the Python package. If it is set, the checkpoint's notes are put there.
  std::vector<Note>* notes = nullptr;
};

}  // namespace shardkeep

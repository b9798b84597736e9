// The options and reports of the calls in checkpoint.h, async.h and transfer.h. Users fill in the
// options and read the reports; python/binding/ converts both for Python.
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

// How long a rank waits for another before the call fails on every rank with DeadlineExceeded.
struct Timeouts {
  // The longest wait for a rank to join the call, or to return from a Stateful's code.
  std::chrono::milliseconds absent = std::chrono::minutes(10);
  // The longest wait for a heartbeat from a rank that has joined. Heartbeats go on during slow I/O.
  std::chrono::milliseconds silent = std::chrono::minutes(2);
  // The longest wait for any of a rank's reads, writes, syncs or GPU copies to finish. Also the
  // longest that a rank waits for a transfer while no rank of the job makes progress.
  std::chrono::milliseconds stalled = std::chrono::minutes(30);
};

// The resources, deadlines and callbacks of one call. None of these options changes what is saved
// or loaded, and ranks may pass different values.
struct RunOptions {
  // The most worker threads on this rank. Fewer run if `memory` lacks buffers for them all. By
  // default 8, or 32 for an object store, where each thread has one request under way.
  std::optional<int> threads;
  // The most bytes that this rank uses for buffers, on the host and again on a GPU. Must be at
  // least 8 MiB. A call that passes data between ranks may need 16 MiB, and takes that much
  // regardless.
  int64_t memory = int64_t{256} << 20;
  // Whether CUDA tensors may pass between ranks over NCCL. If any rank turns this off, they pass
  // through host memory.
  bool use_nccl = true;
  Timeouts timeouts;
  // Called with the bytes that this rank has moved so far and will move in all. Must return
  // quickly. Runs on the caller's thread, or for a background save on the save's thread.
  std::function<void(int64_t done, int64_t total)> on_progress;
  // Called on rank 0 with each of a report's warnings, on the same thread as on_progress. If null,
  // warnings go to standard error.
  std::function<void(const std::string& warning)> on_warning;
};

// One timed part of a call, such as "plan" or "write".
struct Phase {
  std::string name;
  std::chrono::system_clock::time_point start;
  double seconds = 0;
};

// How long a call took. The times are this rank's, and include waiting for the other ranks.
struct Timing {
  // The phases, in order. A save has wait (for the save before), capture, plan, stage (copying the
  // state, in the background only), write and commit. A load has open, plan, read and apply.
  std::vector<Phase> phases;
  double seconds = 0;
  // How much of `seconds` the caller was blocked for. Less than `seconds` for a background save.
  double blocked_seconds = 0;
  // The bytes written or read by all ranks together.
  int64_t job_bytes = 0;
  // The bytes that all ranks together took over from an earlier checkpoint, in an incremental save.
  int64_t job_bytes_reused = 0;

  double bytes_per_second() const {
    return seconds > 0 ? static_cast<double>(job_bytes) / seconds : 0;
  }
};

// How a save compares the copies of a tensor that several ranks hold.
enum class ReplicaCheck : uint8_t {
  // Hash all of a tensor of up to 256 KiB, and 256 samples of 1 KiB of a larger one. A difference
  // that lies outside the samples is missed, and one copy is then stored for all ranks. A job
  // with tensors on GPUs always hashes every byte.
  kSampled,
  // Hash every byte.
  kWhole,
};

// What happens when the ranks' copies of a tensor differ and one must stand for all, as in a load
// on other ranks, a Read or a Gather. kError fails the call, and kFirst takes the copy of the
// lowest rank that held one. Declared replicas, a module's buffers and plain values take the lowest
// holder's copy in either case.
enum class OnDiffering : uint8_t { kError, kFirst };

struct SaveOptions {
  // Replace a checkpoint that is at the path. The old checkpoint stays whole until the new one is.
  bool overwrite = false;
  ReplicaCheck replica_check = ReplicaCheck::kWhole;
  // Fail if the ranks' copies of a key differ, instead of storing them all with a warning.
  bool fail_on_differing = false;
  // The size in bytes that a shard file should not pass. A rank starts another file instead, but
  // one tensor's shard is never split.
  int64_t max_file_size = int64_t{16} << 30;
  // For SaveAsync: return before an optimizer's parameters and state are copied.
  bool deferred = false;
  // For SaveAsync: the most bytes that this rank's copy of the state may take. By default there is
  // no limit. What does not fit is written to storage before the tensors may change again.
  std::optional<int64_t> snapshot_memory;
  // For SaveAsync: the most bytes that this rank's copy of the state may take on its GPUs. Tensors
  // that fit are copied within their GPU, and the call does not wait for that copy. Every rank or
  // none must set this option, and the ranks' numbers may differ.
  std::optional<int64_t> device_memory;
  // A function that rank 0 calls once the checkpoint is committed, and before the save ends on any
  // rank. A background save calls it on its own thread. If the function fails, the save fails on
  // all ranks, and the checkpoint stays. The function must make no collective call.
  std::function<absl::Status()> on_committed;
  // Internal, for shardkeep.compat: also write a .metadata file, by which programs that were
  // written for torch.distributed.checkpoint recognise a finished checkpoint.
  bool as_dcp = false;
  // The ranks that take part. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// What a save, an export or a conversion did. Keys are dotted names. Except for bytes and times, a
// report is the same on every rank.
struct SaveReport {
  // The path of the folder or file that was written.
  std::string path;
  // The bytes that this rank wrote.
  int64_t bytes_written = 0;
  // Keys whose copies differ between ranks.
  std::vector<std::string> differing;
  std::vector<std::string> warnings;
  Timing timing;
  // The bytes that this rank took over from an earlier checkpoint, in an incremental save.
  int64_t bytes_reused = 0;
  // Whether the save went to a Checkpointer's local tier. `path` is then this node's part of the
  // checkpoint, which lasts only until the next save.
  bool local = false;
};

// Whether a key that does not match fails a load (kError), or is only listed in the LoadReport.
enum class Policy : uint8_t { kError, kReport };

// Which ranks read which bytes in a load.
enum class LoadMode : uint8_t {
  // Choose kRank0 if only rank 0 sees the checkpoint. Otherwise kExchange if ranks would read much
  // the same uncached blocks, and kDirect if not. "Much" means that the repeated reads would come
  // to at least 64 MiB, and to at least half of the bytes that are wanted.
  kAuto,
  // Each rank reads its own part.
  kDirect,
  // Each block is read once in the job, by a rank that wants it, and delivered to the others.
  kExchange,
  // Rank 0 reads and delivers everything. The other ranks' locations are not looked at.
  kRank0,
};

// Returns "auto", "direct", "exchange" or "rank0".
std::string ToString(LoadMode mode);
// Returns the mode for which ToString gives `name`, or nullopt if there is none.
std::optional<LoadMode> LoadModeNamed(std::string_view name);

// What becomes of the elements that a resized tensor has beyond the saved shape: they keep their
// values, or are set to zero.
enum class Padding : uint8_t { kKeep, kZeros };

struct LoadOptions {
  // Sets the default of on_missing, on_unexpected and on_mismatch: kError if true, kReport if
  // false.
  bool strict = true;
  // The policy for a key that some rank wants and that was not saved. The key keeps its value.
  std::optional<Policy> on_missing;
  // The policy for a key that no rank wants, and that was saved inside a stateful object or, below
  // the top level, beside wanted tensors. Other unwanted keys never fail a load, so loading only
  // "model" from a checkpoint that also has "optimizer" is no error.
  std::optional<Policy> on_unexpected;
  // The policy for a key that was saved with another shape or kind, or with a dtype that cannot be
  // cast. The key keeps its value.
  std::optional<Policy> on_mismatch;
  LoadMode mode = LoadMode::kAuto;
  // Load only what lies under this dotted name, as if it were the root.
  std::string prefix;
  // Pairs {saved, wanted} of dotted names, of keys or of subtrees, applied after `prefix`. The
  // first pair that matches a saved key counts. An empty name is the root. A renamed key takes the
  // place of one that was saved under its new name, so {"ema", "model"} loads the EMA as the model.
  std::vector<std::pair<std::string, std::string>> rename;

  // The options below use the state's names, which are the names that saved keys have after
  // `prefix` and `rename`. A pattern is a dotted name with a shell's wildcards, where `*` matches
  // dots too. A pattern also covers what lies under the names that it matches: "model.head" covers
  // "model.head.bias".

  // Load only what lies under these dotted names. Empty means everything.
  std::vector<std::string> parts;
  // Patterns of keys to leave out. Those keys keep their values, and are not reported as missing or
  // unexpected.
  std::vector<std::string> drop;
  // Whole tensors and plain values, by dotted name, to load in place of what was saved.
  Map overrides;
  // Accept shapes that differ only by trailing ones, such as [8, 4] and [8, 4, 1, 1].
  bool ignore_trailing_ones = false;
  // Patterns of tensors that may be longer or shorter than saved, in any dimension. Elements keep
  // their indices.
  std::vector<std::string> resize;
  // What a tensor that matches `resize` holds beyond the saved shape.
  Padding padding = Padding::kKeep;
  OnDiffering on_differing = OnDiffering::kError;

  // Internal, for the Python package. Called before anything changes, with each pickled or opaque
  // value that is wanted. An error refuses the load. If `vet` is null, opaque values are refused.
  std::function<absl::Status(const Typed& value)> vet;
  // Internal, for the Python package. Called last, on the caller's thread, when the whole state has
  // been loaded. An error fails the load on every rank.
  std::function<absl::Status(State& state)> on_loaded;

  // The ranks that take part. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// A key whose saved form differs from the form that the state wants.
struct Mismatch {
  std::string key;
  // Descriptions of the two forms, such as "float32 [4, 8]".
  std::string saved;
  std::string wanted;

  bool operator==(const Mismatch&) const = default;
};

// What a Load, a Scatter or a Reshard did. Keys are dotted names. Except for bytes and times, a
// report is the same on every rank.
struct LoadReport {
  // The step, epoch, tag and metrics of the checkpoint. Set only if a Load read a checkpoint that a
  // Checkpointer saved.
  std::optional<Label> label;
  // The bytes that this rank read from storage.
  int64_t bytes_read = 0;
  // The mode that a Load used.
  LoadMode mode = LoadMode::kAuto;
  // Keys that some rank wants and that were not saved.
  std::vector<std::string> missing;
  // Every saved key that no rank wants, inside a stateful object or not.
  std::vector<std::string> unexpected;
  // Keys that were not loaded because their shape, kind or dtype does not fit.
  std::vector<Mismatch> mismatched;
  // Tensors that were converted to another floating type.
  std::vector<Mismatch> cast;
  // Tensors that were loaded into another shape.
  std::vector<Mismatch> resized;
  std::vector<std::string> warnings;
  // How long a Load took. Scatter and Reshard do not measure their time.
  Timing timing;
};

struct GatherOptions {
  // `replica_check` and `fail_on_differing` mean what they mean in SaveOptions.
  ReplicaCheck replica_check = ReplicaCheck::kWhole;
  bool fail_on_differing = false;
  OnDiffering on_differing = OnDiffering::kError;
  // The ranks that take part. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
  // Internal, for the Python package. If not null, receives the state's notes (see planner/note.h)
  // on rank 0.
  std::vector<Note>* notes = nullptr;
};

struct ReadOptions {
  // The dotted names of the keys or subtrees to read, each of which must exist. Empty means
  // everything.
  std::vector<std::string> keys;
  RunOptions run;
  OnDiffering on_differing = OnDiffering::kError;
  // Internal, for the Python package. If not null, receives the checkpoint's notes.
  std::vector<Note>* notes = nullptr;
};

}  // namespace shardkeep

// Checking, summing up, comparing and copying checkpoints, with no live state. The `shardkeep`
// command and the Python package call these functions.
//
// These calls are collective, as Save is, and the ranks share the work. Their memory does not grow
// with the size of the tensors.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

struct ToolOptions {
  // The ranks that share the work. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// A summary of numbers, computed in float64. A complex number counts as its magnitude.
struct Stats {
  // How many of the numbers are finite, NaN and infinite.
  int64_t finite = 0;
  int64_t nans = 0;
  int64_t infs = 0;
  // The rest covers only the finite numbers.
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  double sum = 0;
  double sum_of_squares = 0;

  // Returns NaN if no number is finite.
  double mean() const { return finite > 0 ? sum / static_cast<double>(finite) : NAN; }
  // Returns the Euclidean norm.
  double norm() const { return std::sqrt(sum_of_squares); }
  // Makes this the summary of its own numbers and those of `other`.
  void Add(const Stats& other);
};

struct TensorStats {
  // The dotted name. Where the ranks saved several copies, the rank follows, as in "mean[rank 1]".
  std::string key;
  Stats stats;
};

// Collective. Returns the statistics of each tensor that matches one of the patterns `keys`, which
// are as in LoadOptions::drop, or of every tensor if there are none. Leaves out tensors of the
// types that hold no numbers, such as bits8. Returns NotFound for a pattern that matches no key.
absl::StatusOr<std::vector<TensorStats>> StatsOf(const Location& location,
                                                 const std::vector<std::string>& keys = {},
                                                 const ToolOptions& options = {});

struct VerifyReport {
  // How many files the checkpoint has, and their size in bytes.
  int64_t files = 0;
  int64_t bytes = 0;
  // Whether the format has checksums. False for safetensors and the legacy form of torch.save,
  // where only the structure can be checked.
  bool has_checksums = false;
  // The first fault of each damaged file. Empty means that the checkpoint is sound.
  std::vector<std::string> damage;
  // With VerifyScope::finite, the tensors that have a NaN or an infinity. Empty if there is damage.
  std::vector<TensorStats> non_finite;

  // With VerifyScope::all, a report for each checkpoint, oldest first, with its name in the run
  // folder. The fields above then cover all of them.
  std::vector<VerifyReport> checkpoints;
  std::string name;
};

struct VerifyScope {
  // Whether to read the tensors a second time, and look for NaN and infinity.
  bool finite = false;
  // Whether the path is a run folder, of which to check every finished checkpoint.
  bool all = false;
};

// Collective. Reads every byte of a checkpoint from the store, and checks it. Damaged files are
// listed in the report. A damaged index is an error, DataLoss, unless `scope.all` is set.
absl::StatusOr<VerifyReport> Verify(const Location& location, const ToolOptions& options = {},
                                    const VerifyScope& scope = {});

// How far two tensors a and b of one shape are apart, computed in float64. Both numbers are
// infinite if the tensors differ at a place where one has a NaN or an infinity.
struct Distance {
  // The largest |a - b| of an element.
  double largest = 0;
  // The Euclidean norm of a - b, divided by that of a. Infinite if only a is all zeros.
  double relative = 0;
};

// A key at which two checkpoints differ.
struct Difference {
  std::string key;
  // How the checkpoints differ, such as "only in the first" or "first differs at [0, 3]".
  std::string detail;
  // With DiffScope::stats: the distance of two tensors, and the further keys that are tied to `key`
  // in both checkpoints.
  std::optional<Distance> distance;
  std::vector<std::string> tied;
};

struct DiffReport {
  // The number of keys that both checkpoints have.
  int64_t compared = 0;
  // With DiffScope::stats, those without a distance come first, and then the greatest relative one.
  std::vector<Difference> differences;
  // With DiffScope::stats: the keys that only one checkpoint has, as a further name of a tensor
  // that both have. They are not among the differences.
  std::vector<Difference> ties;
};

struct DiffScope {
  // Whether to measure how far tensors are apart, even if their dtypes differ.
  bool stats = false;
};

// Collective. Compares the keys, types, shapes and bits of two checkpoints, whatever their formats
// and layouts. The checkpoints are equal if the report has no differences.
absl::StatusOr<DiffReport> Diff(const Location& first, const Location& second,
                                const ToolOptions& options = {}, const DiffScope& scope = {});

struct CopyReport {
  // How many of Shardkeep's own checkpoints the destination now has of the source's.
  int64_t checkpoints = 0;
  // The bytes that the ranks together copied, that they shared between the destination's
  // checkpoints, and that they found in place.
  int64_t bytes_copied = 0;
  int64_t bytes_shared = 0;
  int64_t bytes_present = 0;
  // What is wrong with each checkpoint that was left out because the source is damaged.
  std::vector<std::string> damage;
  std::vector<std::string> warnings;
};

// Collective. Copies a checkpoint of any format, or a run folder, with the other files in it. Reads
// each copied file back to check it. A checkpoint appears at the destination only when it is whole,
// and after a failure another call goes on from the files that are there. Returns AlreadyExists
// rather than replace a checkpoint or a file with another.
absl::StatusOr<CopyReport> Copy(const Location& source, const Location& destination,
                                const ToolOptions& options = {});

}  // namespace shardkeep

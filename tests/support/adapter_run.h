// A training job of which only a part changes, for the tests of incremental saves in tests/dcp and
// tests/crash.
#pragma once

#include <map>
#include <string>

#include "support/run.h"

namespace shardkeep::testing {

// A model as plain numbers, so that a test can keep what each save is to hold.
struct Weights {
  // Makes one-dimensional tensors of these lengths, all with different numbers.
  Weights(const std::map<std::string, int64_t>& lengths);

  // Changes every element of a tensor, or the last bit of one.
  void Change(const std::string& key);
  void FlipBit(const std::string& key, size_t element);

  // Returns a rank's state: the tensors sharded by rows, and `note` as a plain value.
  State StateOf(int rank, int ranks) const;
  // Returns an error unless a read of `location` gives these weights.
  absl::Status CheckReadFrom(const Location& location) const;
  // Also checks that Verify finds no damage.
  absl::Status CheckSavedAt(const Location& location) const;

  std::map<std::string, Numbers> tensors;
  std::string note;
};

class AdapterRun : public RunJob {
 public:
  AdapterRun(int ranks, const Location& root, const CheckpointerOptions& options = {})
      : RunJob(ranks, root, options), ranks_(ranks) {}

  // Saves, waits for the save and the pruning, and returns rank 0's report.
  absl::StatusOr<SaveReport> Save(const Weights& weights, int64_t step,
                                  const SaveDetails& details = {});
  // Returns the step that the job resumes at. Fails unless a checkpoint gives `wanted`.
  absl::StatusOr<int64_t> Resume(const Weights& wanted);

  // Rank 0's report of the last save.
  SaveReport last;

 private:
  int ranks_;
};

}  // namespace shardkeep::testing

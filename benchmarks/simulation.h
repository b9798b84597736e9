// What the two halves of shardkeep_bench_plan share: meters, messages as they would travel, and
// checkpoints without data. plan.cc simulates saves and direct loads, and exchange_plan.cc the
// calls that pass data between ranks.
#pragma once

#include <chrono>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/planner/description.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep::bench {

// The results by name. If a name is set several times, the greatest value is kept.
struct Figures {
  template <typename Number>
  void Set(const std::string& name, Number value) {
    values[name] = std::max(values[name], static_cast<double>(value));
  }

  std::map<std::string, double> values;
};

// Measures the time and the memory that have been taken since it was made.
class Meter {
 public:
  Meter();

  double seconds() const;
  // Returns the growth of the peak of resident memory.
  int64_t peak_bytes() const;
  // Returns the growth of the bytes that are allocated.
  int64_t held_bytes() const;

 private:
  int64_t resident_ = 0;
  int64_t allocated_ = 0;
  std::chrono::steady_clock::time_point start_;
};

// A round's payload as it travels between ranks, compressed if a real round would compress it.
struct Sent {
  static absl::StatusOr<Sent> Of(std::string payload, int ranks);
  absl::StatusOr<std::string> Received() const;

  std::string bytes;
  bool compressed = false;
};

// The payloads of a round that reach rank 0, from itself and from each of its children.
struct Arrivals {
  // Makes them of the payload of each rank.
  static absl::StatusOr<Arrivals> Of(int ranks, absl::FunctionRef<std::string(int)> payload_of);
  // Does what rank 0 does with them, up to the call of the round's `decide`.
  absl::StatusOr<Grouped<std::string>> Open() const;
  int64_t bytes() const;

  std::vector<Sent> bundles;
};

// Returns how many bytes rank 0 sends to give `answer` to all ranks. No other rank sends more.
absl::StatusOr<int64_t> BytesToAnnounce(std::string answer, int ranks);

// Returns the index of a checkpoint with `catalog`, in which every rank has a file.
Index HollowIndex(const Catalog& catalog, std::string encoded);
// Writes `index` into `folder`, and the shard files of `writers`, with real footers and holes in
// place of data. Leaves nothing in the page cache.
absl::Status WriteHollow(const Location& folder, const Catalog& catalog, Index index,
                         const std::set<int>& writers);

// Measures rank 0's part in planning a default load, a load in the mode `rank0`, a gather and a
// scatter, of `tensors` tensors that are cut by rows between `ranks` ranks.
absl::Status SimulateExchanges(const Location& folder, int ranks, int tensors, Figures& figures);

}  // namespace shardkeep::bench

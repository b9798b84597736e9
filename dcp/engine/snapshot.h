// A rank's state, ready to be saved: plain values are encoded, and tensors are viewed in place.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/engine/flat_state.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/pipeline/writer.h"
#include "shardkeep/planner/survey.h"

namespace shardkeep {

class Snapshot {
 public:
  // Calls Capture on stateful objects. `state` must outlive the result.
  static absl::StatusOr<Snapshot> Take(const State& state, int rank, int world_size,
                                       const Path* inside = nullptr);

  std::vector<LeafSpec> Specs() const;

  // One for each box of a tensor, or one for a value.
  Fingerprints::mapped_type Fingerprint(int leaf, ReplicaCheck check) const;

  // The records of these writes, and their source, which refers to this snapshot.
  struct Output {
    std::vector<Record> records;
    Source source;
  };
  std::unique_ptr<Output> Prepare(const std::vector<Write>& writes,
                                  const std::vector<int>& leaf_of_entry) const;

 private:
  // The data of one record: a box of a region, or bytes.
  struct Origin {
    const Region* region = nullptr;
    const std::string* bytes = nullptr;
  };

  Snapshot() = default;

  std::string EncodeAsSubtree() const;
  void AddParts(int entry, std::vector<Record>& records, std::vector<Origin>& origins) const;

  FlatState flat_;
  // By leaf: the encoded value, or the encoded catalog of a PerRank's subtree.
  std::vector<std::string> bytes_;
  absl::flat_hash_map<int, std::unique_ptr<Snapshot>> subtrees_;
};

}  // namespace shardkeep

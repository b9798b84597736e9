// A rank's state, ready to be saved: tensors and large bytes are viewed in place, and the rest is
// encoded.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/pipeline/writer.h"
#include "shardkeep/dcp/state/flat_state.h"
#include "shardkeep/dcp/state/value_codec.h"
#include "shardkeep/planner/survey.h"

namespace shardkeep {

class CapturedState {
 public:
  // Calls Capture on stateful objects. `state` must outlive the result.
  static absl::StatusOr<CapturedState> Take(const State& state, int rank, int world_size);
  // For the full state of a scatter, which has no DTensor, and whose PerRanks stand for all ranks'.
  static absl::StatusOr<CapturedState> TakeFull(const State& full);

  const std::vector<Leaf>& leaves() const { return flat_.leaves; }
  // Copies any large bytes of the leaf. For one thread at a time.
  const std::string& bytes(int leaf) const { return bytes_[leaf].Joined(); }
  // Of a PerRank: its value, or in a full state, all its values by key.
  using Subtrees = std::map<int64_t, std::unique_ptr<CapturedState>>;
  const CapturedState& subtree(int leaf) const { return *subtrees(leaf).begin()->second; }
  const Subtrees& subtrees(int leaf) const { return subtrees_.at(leaf); }
  // A GPU that one of its tensors is on, or null.
  Device* device() const { return flat_.device; }
  // Whether a plain value refers to memory that the caller may change after the call of a save.
  bool HasLentBytes() const;

  // Its own, and those of the subtrees.
  std::vector<FlatState*> FlatStates();

  std::vector<LeafSpec> Specs() const;
  std::vector<Note> Notes() const;
  // The catalog that has each leaf whole, on rank 0.
  Catalog AsWhole() const;

  // One for each box of a tensor, or one for a value.
  absl::StatusOr<Fingerprints::mapped_type> Fingerprint(int leaf, ReplicaCheck check) const;

  // The records of these writes, and their source, which refers to this snapshot.
  struct Output {
    std::vector<Record> records;
    // For each record, as in Leaf.
    std::vector<bool> steady;
    RecordSource source;
  };
  std::unique_ptr<Output> Prepare(const std::vector<Write>& writes,
                                  const std::vector<int>& leaf_of_entry) const;

 private:
  // The data of one record: a box of a region, or bytes.
  struct RecordData {
    const Region* region = nullptr;
    const EncodedValue* bytes = nullptr;
    bool steady = true;
  };

  CapturedState() = default;

  // Leaves out the subtrees.
  static absl::StatusOr<CapturedState> TakeLeaves(const State& state, int rank, int world_size,
                                                  const Path* inside);
  absl::Status AddSubtree(int leaf, int64_t key, const State& value);
  // The leaves that are a PerRank, in the order in which their objects are to be asked.
  std::vector<int> PerRankLeaves() const;
  bool HasPickles(int leaf) const;
  bool HasPickles() const;
  void AddParts(int entry, std::vector<Record>& records,
                std::vector<RecordData>& data_of_records) const;

  FlatState flat_;
  // By leaf: the encoded value, or the encoded catalog of a PerRank's subtree.
  std::vector<EncodedValue> bytes_;
  absl::flat_hash_map<int, Subtrees> subtrees_;
};

}  // namespace shardkeep

// A rank's state, ready to be saved: tensors and large Bytes are viewed in place, and other plain
// values are encoded. Save and SaveAsync capture a state to write it, and LiveState captures one
// for a gather, a scatter, a reshard or an export.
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

// Leaves are identified by their position in leaves(). The value of a PerRank leaf is captured as a
// CapturedState of its own, called a subtree.
class CapturedState {
 public:
  // Captures this rank's `state`, calling Capture on its stateful objects. `state` must outlive the
  // result.
  static absl::StatusOr<CapturedState> Take(const State& state, int rank, int world_size);
  // Captures the full state of a scatter, which must outlive the result. Returns an error if `full`
  // has a DTensor, or a PerRank without the ranks' values in all().
  static absl::StatusOr<CapturedState> TakeFull(const State& full);

  const std::vector<Leaf>& leaves() const { return flat_.leaves; }
  // Returns the encoded value of a plain leaf or, after Take, the encoded catalog of a PerRank's
  // subtree. Copies any large Bytes of the leaf. For one thread at a time.
  const std::string& bytes(int leaf) const { return bytes_[leaf].Joined(); }
  const EncodedValue& value(int leaf) const { return bytes_[leaf]; }
  // The subtrees of a PerRank leaf. After Take there is one, for this rank's value. After TakeFull
  // there is one for each key of PerRank::all().
  using Subtrees = std::map<int64_t, std::unique_ptr<CapturedState>>;
  const CapturedState& subtree(int leaf) const { return *subtrees(leaf).begin()->second; }
  const Subtrees& subtrees(int leaf) const { return subtrees_.at(leaf); }
  // Returns a GPU that one of the state's tensors is on, or null if there is none.
  Device* device() const { return flat_.device; }
  // Returns whether a plain value refers to memory that the caller may change once the call of a
  // save has returned (see Bytes::lent).
  bool HasLentBytes() const;

  // Returns the FlatState of this state, followed by those of its subtrees.
  std::vector<FlatState*> FlatStates();

  // Returns the description of the leaves and the notes, for the planner.
  Description Describe() const;
  // Returns the notes of the stateful objects, with paths from the root of the state.
  std::vector<Note> Notes() const;
  // Returns a catalog in which rank 0 holds every leaf whole.
  Catalog AsWhole() const;

  // What a FileWriter needs: the records, and the source of their bytes. The source refers to this
  // CapturedState, which must outlive it.
  struct Output {
    std::vector<Record> records;
    // For each record, whether its bytes stay as they are after the call of a save has returned.
    std::vector<bool> steady;
    // For each record, whether it is of a tensor that the catalog lists, and so of none in a
    // PerRank.
    std::vector<bool> of_tensor;
    RecordSource source;
  };
  // Returns the records for the `writes` that the plan gives this rank. `leaf_of_entry` maps each
  // catalog entry to its leaf.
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

  // Flattens `state` and encodes its plain values, without capturing the subtrees of PerRanks.
  // `inside` is the path of the PerRank whose value `state` is, or null for a whole state.
  static absl::StatusOr<CapturedState> TakeLeaves(const State& state, int rank, int world_size,
                                                  const Path* inside);
  absl::Status AddSubtree(int leaf, int64_t key, const State& value);
  // Returns the PerRank leaves, in the order in which the objects in them are to be captured.
  std::vector<int> PerRankLeaves() const;
  bool HasPickles(int leaf) const;
  bool HasPickles() const;
  // Adds a record for each leaf of this subtree, as parts of the per-rank entry `entry`. Tied
  // leaves get none.
  void AddParts(int entry, std::vector<Record>& records,
                std::vector<RecordData>& data_of_records) const;

  FlatState flat_;
  // For each leaf: the encoded value, or the encoded catalog of a PerRank's subtree. Empty for a
  // tensor.
  std::vector<EncodedValue> bytes_;
  absl::flat_hash_map<int, Subtrees> subtrees_;
};

}  // namespace shardkeep

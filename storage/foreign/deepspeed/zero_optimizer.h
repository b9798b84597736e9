// Interprets one rank's optimizer file of a DeepSpeed tag folder, which has the rank's flat master
// weights and the state of the optimizer that steps them. Used by zero_reader.cc.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/foreign/deepspeed/zero_layout.h"

namespace shardkeep {

class ZeroOptimizer {
 public:
  // `graph` is the file's pickle, which must outlive the result.
  static absl::StatusOr<ZeroOptimizer> Of(pickle::Graph& graph);

  bool is_stage_3() const { return is_stage_3_; }
  // Returns the number of ranks that the file says have saved.
  int world_size() const { return world_size_; }
  // Returns the rank's master weights of each flat group.
  const std::vector<TorchTensor>& weights() const { return weights_; }
  // Returns what FlatGroup::Make takes as `gaps` for flat group `g`.
  const pickle::Node& GapsOf(size_t g) const { return (*gaps_)[g]; }

  // Returns the step counts and the groups' settings as leaves without paths. All ranks of one save
  // have equal contents in these leaves.
  absl::StatusOr<std::vector<TorchLeaf>> Marks(pickle::Visits& visits) const;

  // Returns the rank's shards of each parameter's state, under `base`, "state", the parameter's
  // name and the field's name. With `is_first`, the result also has what is not sharded: the step
  // counts, and "param_groups" with the parameters' names.
  absl::StatusOr<std::vector<TorchLeaf>> Leaves(const std::vector<FlatGroup>& groups,
                                                const Path& base, bool is_first,
                                                pickle::Visits& visits) const;

  // Returns the attributes of the scaler of a float16 run as a dict, or None for other runs.
  const pickle::Node& LossScaler() const;

 private:
  // What the optimizer holds for one flat group.
  struct FlatState {
    // The names and values, in turn, of the state's fields.
    pickle::Nodes fields;
    // Whether a field with the length of the weights is also laid out like the weights.
    bool is_elementwise = true;
  };

  absl::Status FindStates(const pickle::Node& inner);
  absl::Status AddState(const pickle::Node& fields, const pickle::Node& step, bool is_elementwise,
                        pickle::Visits& visits);
  absl::Status AddField(const FlatGroup& group, size_t g, size_t field, const Path& base,
                        bool is_first, pickle::Visits& visits, std::vector<TorchLeaf>& out) const;
  absl::StatusOr<TorchTree> NamedGroups(const std::vector<FlatGroup>& groups, const Path& base,
                                        pickle::Visits& visits) const;

  pickle::Graph* graph_ = nullptr;
  // The state_dict of ZeRO's wrapper around the optimizer, and some of its entries.
  const pickle::Node* wrapper_ = nullptr;
  const pickle::Node* gaps_ = nullptr;
  const pickle::Node* paddings_ = nullptr;
  const pickle::Node* param_groups_ = nullptr;
  bool is_stage_3_ = false;
  int world_size_ = 1;
  std::vector<TorchTensor> weights_;
  // One item for each flat group, or none if the optimizer's state was removed from the file.
  std::vector<FlatState> states_;
};

}  // namespace shardkeep

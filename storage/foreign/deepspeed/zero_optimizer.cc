#include "shardkeep/storage/foreign/deepspeed/zero_optimizer.h"

#include "shardkeep/base/status.h"
#include "shardkeep/planner/mesh.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"

namespace shardkeep {
namespace {

using pickle::Node;
using pickle::Nodes;

// Returns a tensor or a plain value as a leaf without a path.
absl::StatusOr<TorchLeaf> LoneLeaf(const Node& node, pickle::Visits& visits) {
  // Each parameter gets a copy of its flat group's step, and the copies must stay apart.
  TorchLeaf leaf{.may_tie = false};
  SK_ASSIGN_OR_RETURN(std::optional<TorchTensor> tensor, TorchTensor::Of(node));
  if (tensor) {
    leaf.Hold(*std::move(tensor));
    return leaf;
  }
  SK_ASSIGN_OR_RETURN(const proto::Value value, pickle::ValueOf(node, visits, visits));
  leaf.value = value.SerializeAsString();
  return leaf;
}

// Returns the number of ranks in `partition_count`, which ZeRO 1 and 2 have for each group.
absl::StatusOr<int> PartitionCountIn(const Node& counts) {
  SK_ASSIGN_OR_RETURN(const int64_t count,
                      (counts.is_sequence() ? counts[0] : counts).Count("its number of ranks"));
  if (count == 0 || count > kMaxRanks) return absl::DataLossError("its number of ranks is absurd");
  for (const Node* other : counts.items) {
    if (other->number != count) return RefuseDeepSpeed("expert parallelism");
  }
  return static_cast<int>(count);
}

}  // namespace

absl::StatusOr<ZeroOptimizer> ZeroOptimizer::Of(pickle::Graph& graph) {
  const Node& wrapper = graph.root->Entry("optimizer_state_dict");
  if (!wrapper.Entry("ds_zero_partition_groups").is_none()) {
    return RefuseDeepSpeed("expert parallelism");
  }
  ZeroOptimizer own;
  own.graph_ = &graph;
  own.wrapper_ = &wrapper;
  own.gaps_ = &wrapper.Entry("param_alignment_paddings");
  own.paddings_ = &wrapper.Entry("group_paddings");
  own.is_stage_3_ = !wrapper.Entry("fp32_flat_groups").is_none();
  const Node& weights =
      wrapper.Entry(own.is_stage_3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups");
  if (!weights.is_sequence()) return absl::DataLossError("it has no master weights of ZeRO");
  for (const Node* flat : weights.items) {
    SK_ASSIGN_OR_RETURN(std::optional<TorchTensor> tensor, TorchTensor::Of(*flat));
    if (!tensor || tensor->elements.shape.size() != 1) {
      return absl::DataLossError("its master weights are no flat tensors");
    }
    own.weights_.push_back(*std::move(tensor));
  }
  SK_ASSIGN_OR_RETURN(own.world_size_, PartitionCountIn(wrapper.Entry("partition_count")));
  SK_RETURN_IF_ERROR(own.FindStates(
      wrapper.Entry(own.is_stage_3_ ? "optimizer_state_dict" : "base_optimizer_state")));
  return own;
}

absl::Status ZeroOptimizer::FindStates(const Node& inner) {
  pickle::Visits visits{MostVisits(*graph_)};
  param_groups_ = &inner.Entry("param_groups");
  if (inner.is_none()) return absl::OkStatus();
  // With `elastic_checkpoint`, DeepSpeed lists the groups' states and saves no settings.
  if (inner.is_sequence()) {
    const Node& step = wrapper_->Entry("base_optimizer_state_step");
    for (const Node* fields : inner.items)
      SK_RETURN_IF_ERROR(AddState(*fields, step, true, visits));
  }
  absl::flat_hash_map<int64_t, const Node*> state_at;
  const Nodes states = pickle::PairsOf(inner.Entry("state")).value_or(Nodes());
  for (size_t i = 0; i < states.size(); i += 2) {
    if (states[i]->kind == Node::Kind::kInteger) state_at[states[i]->number] = states[i + 1];
  }
  const Node none;
  for (const Node* group : param_groups_->items) {
    SK_RETURN_IF_ERROR(visits.Add(0, std::ssize(group->items)));
    const Node& step = group->Entry("step");
    // ZeRO arranges Muon's momentum by whole matrices, and not like the weights.
    const bool is_elementwise = group->Entry("use_muon").number == 0;
    for (const Node* position : group->Entry("params").items) {
      const auto found = state_at.find(position->number);
      SK_RETURN_IF_ERROR(
          AddState(found == state_at.end() ? none : *found->second, step, is_elementwise, visits));
    }
  }
  if (states_.size() == weights_.size()) return absl::OkStatus();
  return RefuseDeepSpeed("an optimizer that does not step each partition as one tensor");
}

// `step` is the count that Apex's and DeepSpeed's older FusedAdam keep in the group, or None.
absl::Status ZeroOptimizer::AddState(const Node& fields, const Node& step, bool is_elementwise,
                                     pickle::Visits& visits) {
  Nodes pairs = pickle::PairsOf(fields).value_or(Nodes());
  SK_RETURN_IF_ERROR(visits.Add(0, 1 + std::ssize(pairs)));
  if (!pairs.empty() && !step.is_none() && fields.Entry("step").is_none()) {
    pairs.insert(pairs.end(), {&graph_->AddText("step"), &step});
  }
  states_.push_back({std::move(pairs), is_elementwise});
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TorchLeaf>> ZeroOptimizer::Marks(pickle::Visits& visits) const {
  std::vector<TorchLeaf> marks;
  SK_ASSIGN_OR_RETURN(marks.emplace_back(), LoneLeaf(*param_groups_, visits));
  for (const FlatState& state : states_) {
    for (size_t i = 0; i < state.fields.size(); i += 2) {
      if (state.fields[i]->text != "step") continue;
      SK_ASSIGN_OR_RETURN(marks.emplace_back(), LoneLeaf(*state.fields[i + 1], visits));
    }
  }
  return marks;
}

absl::StatusOr<std::vector<TorchLeaf>> ZeroOptimizer::Leaves(const std::vector<FlatGroup>& groups,
                                                             const Path& base, bool is_first,
                                                             pickle::Visits& visits) const {
  std::vector<TorchLeaf> leaves;
  for (size_t g = 0; g < states_.size(); ++g) {
    for (size_t field = 0; field < states_[g].fields.size(); field += 2) {
      SK_RETURN_IF_ERROR(AddField(groups[g], g, field, base, is_first, visits, leaves));
    }
  }
  if (!is_first || !param_groups_->is_sequence()) return leaves;
  SK_ASSIGN_OR_RETURN(TorchTree named, NamedGroups(groups, base, visits));
  std::ranges::move(named.leaves, std::back_inserter(leaves));
  return leaves;
}

absl::Status ZeroOptimizer::AddField(const FlatGroup& group, size_t g, size_t field,
                                     const Path& base, bool is_first, pickle::Visits& visits,
                                     std::vector<TorchLeaf>& out) const {
  const std::string_view name = states_[g].fields[field]->text;
  SK_ASSIGN_OR_RETURN(TorchLeaf saved, LoneLeaf(*states_[g].fields[field + 1], visits));
  // ZeRO 1 and 2 cut the padding off the weights, and leave it on the optimizer's state.
  const int64_t extra =
      saved.shape.size() == 1 ? saved.shape[0] - weights_[g].elements.shape[0] : -1;
  const bool is_sharded = states_[g].is_elementwise && name != "step" && extra >= 0 &&
                          (extra == 0 || extra == (*paddings_)[g].number);
  if (!is_sharded && !saved.shape.empty() && !(name == "step" && Volume(saved.shape) == 1)) {
    saved = {.value = OpaqueValue("DeepSpeed's state of a whole partition")};
  }
  if (!is_sharded && !is_first) return absl::OkStatus();
  for (size_t i = 0; i < group.parameters().size(); ++i) {
    const std::string_view parameter = group.parameters()[i].name->text;
    TorchLeaf leaf = is_sharded ? group.ShardsOf(i, saved.parts[0].tensor) : saved;
    const auto bytes = static_cast<int64_t>(parameter.size() + name.size() + leaf.value.size());
    SK_RETURN_IF_ERROR(visits.Add(0, 1 + std::ssize(leaf.parts) + bytes / pickle::kBytesPerVisit));
    if (!is_first && leaf.parts.empty()) continue;
    leaf.may_tie = false;
    leaf.path = base;
    leaf.path.insert(leaf.path.end(), {"state", std::string(parameter), std::string(name)});
    out.push_back(std::move(leaf));
  }
  return absl::OkStatus();
}

absl::StatusOr<TorchTree> ZeroOptimizer::NamedGroups(const std::vector<FlatGroup>& groups,
                                                     const Path& base,
                                                     pickle::Visits& visits) const {
  Nodes named;
  size_t g = 0;
  for (const Node* group : param_groups_->items) {
    Nodes names;
    for (const size_t stop = g + group->Entry("params").items.size(); g < stop; ++g) {
      for (const ZeroParameter& parameter : groups[g].parameters()) names.push_back(parameter.name);
    }
    const Nodes pairs = pickle::PairsOf(*group).value_or(Nodes());
    SK_RETURN_IF_ERROR(visits.Add(0, std::ssize(pairs)));
    Nodes settings;
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const std::string_view key = pairs[i]->text;
      // The saved `param_names` are from before ZeRO dropped and reordered parameters.
      if (key == "params" || key == "param_names") continue;
      settings.insert(settings.end(), {pairs[i], pairs[i + 1]});
    }
    settings.insert(settings.end(),
                    {&graph_->AddText("params"), &graph_->AddList(std::move(names))});
    named.push_back(&graph_->AddDict(std::move(settings)));
  }
  graph_->root =
      &graph_->AddDict({&graph_->AddText("param_groups"), &graph_->AddList(std::move(named))});
  return TreeOf(*graph_, base);
}

const Node& ZeroOptimizer::LossScaler() const {
  static const Node& none = *new Node;
  const Node& scaler = wrapper_->Entry("loss_scaler");
  const bool is_used = wrapper_->Entry("dynamic_loss_scale").number != 0;
  return is_used && scaler.state != nullptr ? *scaler.state : none;
}

}  // namespace shardkeep

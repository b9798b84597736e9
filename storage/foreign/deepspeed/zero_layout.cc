#include "shardkeep/storage/foreign/deepspeed/zero_layout.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"

namespace shardkeep {
namespace {

// The most elements of a flat group, so that no element's position overflows.
constexpr int64_t kLargestFlatGroup = int64_t{1} << 48;

}  // namespace

absl::StatusOr<std::vector<ZeroParameter>> ZeroParametersIn(const pickle::Node& shapes,
                                                            pickle::Visits& visits) {
  const std::optional<pickle::Nodes> pairs = pickle::PairsOf(shapes);
  if (!pairs) return absl::DataLossError("its parameters' shapes are no dict");
  std::vector<ZeroParameter> parameters;
  for (size_t i = 0; i < pairs->size(); i += 2) {
    const pickle::Node* name = (*pairs)[i];
    if (name->kind != pickle::Node::Kind::kText) {
      return absl::DataLossError("a parameter's name is no text");
    }
    SK_RETURN_IF_ERROR(visits.Add(0, 1 + std::ssize(name->text) / pickle::kBytesPerVisit));
    SK_ASSIGN_OR_RETURN(Dims shape, (*pairs)[i + 1]->Counts("a parameter's shape"));
    SK_RETURN_IF_ERROR(AsDamage(CheckShape(shape)));
    parameters.push_back({name, std::move(shape)});
  }
  return parameters;
}

absl::StatusOr<FlatGroup> FlatGroup::Make(std::vector<ZeroParameter> parameters, bool is_stage_3,
                                          int world_size, const pickle::Node& gaps) {
  if (!gaps.is_none() && gaps.items.size() != parameters.size()) {
    return MixedSaves("the model file and the optimizer files list different parameters");
  }
  FlatGroup group;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int64_t size = Volume(parameters[i].shape);
    SK_ASSIGN_OR_RETURN(const int64_t gap, gaps.is_none() ? 0 : gaps[i].Count("a padding"));
    if (std::max({size, gap, group.starts_.back()}) > kLargestFlatGroup) {
      return absl::DataLossError("its parameters are too large");
    }
    group.starts_.push_back(group.starts_.back() +
                            (is_stage_3 ? RoundUp(size, world_size) / world_size : size + gap));
  }
  group.parameters_ = std::move(parameters);
  group.is_stage_3_ = is_stage_3;
  group.world_size_ = world_size;
  return group;
}

absl::Status FlatGroup::MoveTo(int rank, int64_t length) {
  rank_ = rank;
  const int64_t needed = starts_.back();
  // ZeRO 1 and 2 pad the joined parameters to an even length on each rank, and some of their
  // optimizers save that padding.
  const int64_t most = RoundUp(needed, int64_t{2} * world_size_);
  const bool fits = is_stage_3_ ? length == needed
                                : length <= most - held_.stop &&
                                      (rank_ + 1 < world_size_ || held_.stop + length >= needed);
  if (!fits) {
    return MixedSaves(absl::StrCat("a partition of ", length,
                                   " elements does not fit the parameters in the model file"));
  }
  if (!is_stage_3_) held_ = {held_.stop, held_.stop + length};
  return absl::OkStatus();
}

TorchLeaf FlatGroup::ShardsOf(size_t i, const TorchTensor& flat) const {
  TorchLeaf leaf{.kind = TorchLeaf::Kind::kShards,
                 .dtype = flat.elements.dtype,
                 .shape = parameters_[i].shape};
  if (is_stage_3_) {
    const int64_t cut = starts_[i + 1] - starts_[i];
    leaf.AddFlatParts(flat.Part({{starts_[i]}, {cut}}), {rank_ * cut, (rank_ + 1) * cut});
  } else {
    leaf.AddFlatParts(flat, {held_.start - starts_[i], held_.stop - starts_[i]});
  }
  return leaf;
}

}  // namespace shardkeep

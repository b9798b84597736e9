#include "shardkeep/storage/foreign/torch/xla_reader.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_replace.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/mesh.h"
#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/torch/pickled_values.h"

namespace shardkeep {
namespace {

using pickle::Node;
using Kind = TorchLeaf::Kind;

std::string WithoutWrappers(const std::string& name) {
  return absl::StrReplaceAll(name, {{"_fsdp_wrapped_module.", ""}, {"_fpw_module.", ""}});
}

std::string Joined(std::string_view wrapper, std::string_view name) {
  return std::string(wrapper) + (wrapper.empty() ? "" : ".") + std::string(name);
}

// A parameter of the model.
struct Member {
  std::string name;
  Dims shape;
};

// A parameter as the optimizer saw it: a rank's part of one model parameter, or of several that
// were flattened into one.
using Sharded = std::vector<Member>;

class Unsharder {
 public:
  explicit Unsharder(int64_t visits) : visits_left_(visits) {}

  absl::Status ReadMetadata(const Node& metadata) {
    SK_ASSIGN_OR_RETURN(rank_, metadata.Entry("rank").Count("its rank"));
    if (rank_ >= kMaxRanks) return absl::DataLossError("its rank is too large");
    absl::flat_hash_map<std::string_view, const Node*> flattened;
    const Node& flatten_info = metadata.Entry("flatten_info");
    for (size_t i = 0; i + 1 < flatten_info.items.size(); i += 2) {
      flattened[flatten_info.items[i]->text] = flatten_info.items[i + 1];
    }
    const std::vector<const Node*>& wrappers = metadata.Entry("shard_info").items;
    for (size_t w = 0; w + 1 < wrappers.size(); w += 2) {
      const std::vector<const Node*>& shards = wrappers[w + 1]->items;
      for (size_t s = 0; s + 1 < shards.size(); s += 2) {
        const std::string name = Joined(wrappers[w]->text, shards[s + 1]->Entry("_orig_name").text);
        position_of_[Joined(wrappers[w]->text, shards[s]->text)] = sharded_.size();
        sharded_.emplace_back();
        SK_RETURN_IF_ERROR(Spend(name.size() + shards[s]->text.size()));
        const auto flat = flattened.find(name);
        if (flat == flattened.end()) {
          SK_RETURN_IF_ERROR(AddMember(name, shards[s + 1]->Entry("_orig_size")));
          continue;
        }
        const Node& names = (*flat->second)[0];
        for (size_t m = 0; m < names.items.size(); ++m) {
          SK_RETURN_IF_ERROR(
              AddMember(name.substr(0, name.rfind('.') + 1) + std::string(names[m].text),
                        (*flat->second)[1][m]));
        }
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<TorchLeaf>> Run(std::vector<TorchLeaf> leaves) {
    local_shapes_.resize(sharded_.size());
    for (const TorchLeaf& leaf : leaves) {
      const auto position = position_of_.find(leaf.path.back().name());
      if (position != position_of_.end()) local_shapes_[position->second] = leaf.shape;
    }
    for (TorchLeaf& leaf : leaves) {
      if (leaf.path.back() == "param_groups") NameParameters(leaf, leaves);
    }
    for (TorchLeaf& leaf : leaves) SK_RETURN_IF_ERROR(Add(std::move(leaf)));
    return std::move(out_);
  }

 private:
  // Maps a parameter's position in an optimizer's state to its index in `sharded_`.
  using Positions = std::map<int64_t, size_t>;

  // Charges the visits for a name of this length, since a pickle can list one long name any number
  // of times.
  absl::Status Spend(size_t bytes) {
    visits_left_ -= 1 + static_cast<int64_t>(bytes) / pickle::kBytesPerVisit;
    if (visits_left_ >= 0) return absl::OkStatus();
    return absl::DataLossError("its shard_metadata has too many parameters");
  }

  absl::Status AddMember(const std::string& name, const Node& size) {
    SK_RETURN_IF_ERROR(Spend(name.size()));
    SK_ASSIGN_OR_RETURN(Dims shape, size.Counts("a parameter's shape"));
    SK_RETURN_IF_ERROR(AsDamage(CheckShape(shape)));
    sharded_.back().push_back({WithoutWrappers(name), std::move(shape)});
    return absl::OkStatus();
  }

  // Returns the key that is the parameter's position, if `path` leads into the `state` of the
  // optimizer at the path `optimizer`. Returns null for any other path.
  static const Key* PositionIn(const Path& optimizer, const Path& path) {
    const size_t depth = optimizer.size();
    const bool fits = path.size() > depth + 2 && path[depth] == "state" &&
                      path[depth + 1].kind() == Key::Kind::kNumber &&
                      std::equal(optimizer.begin(), optimizer.end(), path.begin());
    return fits ? &path[depth + 1] : nullptr;
  }

  static proto::Value::Sequence* ParametersOf(proto::Value& group) {
    for (int i = 0; i + 1 < group.map().items_size(); i += 2) {
      if (group.map().items(i).text() == "params")
        return group.mutable_map()->mutable_items(i + 1)->mutable_list();
    }
    return nullptr;
  }

  // Works out which parameter each of an optimizer's positions stands for, or returns an empty map
  // if that is in doubt. `groups` has each group's positions, and `shapes` the shape of each
  // position's state.
  //
  // Each group has its parameters in the model's order. So one group of all parameters is certain,
  // and so are groups that share no shape with each other or with a parameter that is in no group.
  Positions Match(const std::vector<std::vector<int64_t>>& groups,
                  const std::map<int64_t, Dims>& shapes) const {
    Positions positions;
    if (groups.size() == 1 && groups[0].size() == sharded_.size()) {
      for (size_t i = 0; i < sharded_.size(); ++i) {
        const auto shape = shapes.find(groups[0][i]);
        if (shape != shapes.end() && !local_shapes_[i].empty() && shape->second != local_shapes_[i])
          return {};
        positions[groups[0][i]] = i;
      }
      return positions;
    }
    absl::flat_hash_map<Dims, std::vector<size_t>> unmatched;
    for (size_t i = 0; i < sharded_.size(); ++i) unmatched[local_shapes_[i]].push_back(i);
    for (const std::vector<int64_t>& group : groups) {
      absl::flat_hash_map<Dims, std::vector<int64_t>> by_shape;
      for (const int64_t position : group) {
        if (!shapes.contains(position)) return {};
        by_shape[shapes.at(position)].push_back(position);
      }
      for (const auto& [shape, alike] : by_shape) {
        const std::vector<size_t> candidates = std::exchange(unmatched[shape], {});
        if (candidates.size() != alike.size()) return {};
        for (size_t i = 0; i < alike.size(); ++i) positions[alike[i]] = candidates[i];
      }
    }
    return positions;
  }

  // Replaces the positions in an optimizer's `param_groups` with the parameters' names, if Match
  // can tell them, and records the optimizer in `optimizers_`.
  void NameParameters(TorchLeaf& groups, const std::vector<TorchLeaf>& leaves) {
    if (optimizers_.size() == kMostOptimizers) return;
    auto& [path, positions] =
        optimizers_.emplace_back(Path(groups.path.begin(), groups.path.end() - 1), Positions());
    std::map<int64_t, Dims> shapes;
    for (const TorchLeaf& leaf : leaves) {
      const Key* position = PositionIn(path, leaf.path);
      if (position != nullptr && !leaf.shape.empty()) shapes[position->number()] = leaf.shape;
    }
    proto::Value value;
    if (!value.ParseFromString(groups.value)) return;
    std::vector<std::vector<int64_t>> numbers;
    for (proto::Value& group : *value.mutable_list()->mutable_items()) {
      const proto::Value::Sequence* parameters = ParametersOf(group);
      if (parameters == nullptr) return;
      numbers.emplace_back();
      for (const proto::Value& item : parameters->items()) numbers.back().push_back(item.integer());
    }
    positions = Match(numbers, shapes);
    if (positions.empty()) return;
    for (int g = 0; g < std::ssize(numbers); ++g) {
      proto::Value::Sequence& names = *ParametersOf(*value.mutable_list()->mutable_items(g));
      names.clear_items();
      for (const int64_t number : numbers[g]) {
        for (const Member& member : sharded_[positions[number]])
          names.add_items()->set_text(member.name);
      }
    }
    groups.value = value.SerializeAsString();
  }

  absl::Status Add(TorchLeaf leaf) {
    const size_t last = leaf.path.size() - 1;
    if (const auto found = position_of_.find(leaf.path[last].name()); found != position_of_.end()) {
      return Divide(leaf, last, sharded_[found->second]);
    }
    for (const auto& [optimizer, positions] : optimizers_) {
      const Key* position = PositionIn(optimizer, leaf.path);
      if (position == nullptr) continue;
      const auto found = positions.find(position->number());
      if (found != positions.end())
        return Divide(leaf, optimizer.size() + 1, sharded_[found->second]);
      leaf = {.path = leaf.path,
              .value = OpaqueValue("torch_xla's state of a parameter that the file does not name")};
    }
    if (Key& key = leaf.path[last]; key.kind() == Key::Kind::kName)
      key = WithoutWrappers(key.name());
    out_.push_back(std::move(leaf));
    return absl::OkStatus();
  }

  // Adds a copy of `leaf` for each member, with the member's name as key number `step` of the path.
  // A tensor's copy holds this rank's part of that member.
  absl::Status Divide(const TorchLeaf& leaf, size_t step, const Sharded& members) {
    int64_t start = 0;
    for (const auto& [name, shape] : members) {
      SK_RETURN_IF_ERROR(Spend(name.size() + leaf.value.size()));
      TorchLeaf& added = out_.emplace_back(leaf);
      added.path[step] = name;
      // A scalar such as an optimizer's step is copied for each member, and the copies must not be
      // tied into one tensor.
      added.may_tie = false;
      if (leaf.kind != Kind::kTensor || leaf.shape.empty()) continue;
      added.kind = Kind::kShards;
      added.shape = shape;
      added.parts.clear();
      if (leaf.shape[0] > kLongest || start > kLongest)
        return absl::DataLossError("a shard is too long");
      const Range own{rank_ * leaf.shape[0], (rank_ + 1) * leaf.shape[0]};
      if (leaf.shape.size() > 1) {
        SK_RETURN_IF_ERROR(Within(Quoted(name), AddRows(leaf.parts[0].tensor, own, added)));
      } else {
        added.AddFlatParts(leaf.parts[0].tensor, {own.start - start, own.stop - start});
      }
      start += Volume(shape);
    }
    return absl::OkStatus();
  }

  // Adds this rank's `rows` of a parameter to the leaf, without the padding. With
  // `shard_param_on_dim_0`, a shard keeps its other dimensions and only the rows are padded.
  static absl::Status AddRows(const TorchTensor& local, Range rows, TorchLeaf& leaf) {
    Box box = Box::Whole(local.elements.shape);
    if (leaf.shape.empty() ||
        !std::ranges::equal(std::span(box.shape).subspan(1), std::span(leaf.shape).subspan(1))) {
      return absl::DataLossError("its shard does not fit its shape");
    }
    box.shape[0] = std::min(rows.stop, leaf.shape[0]) - rows.start;
    if (box.shape[0] <= 0) return absl::OkStatus();
    TorchTensor part = local.Part(box);
    box.offset[0] = rows.start;
    leaf.parts.push_back({std::move(box), std::move(part)});
    return absl::OkStatus();
  }

  static constexpr size_t kMostOptimizers = 64;
  // The greatest length of a shard, so that no element's position overflows.
  static constexpr int64_t kLongest = int64_t{1} << 38;

  int64_t visits_left_;
  int64_t rank_ = 0;
  // The sharded parameters, in the model's order.
  std::vector<Sharded> sharded_;
  // The shape of this rank's shard of each of `sharded_`, or empty if the file does not have it.
  std::vector<Dims> local_shapes_;
  // Each parameter's index in `sharded_`, by its key in the model's state_dict.
  absl::flat_hash_map<std::string, size_t> position_of_;
  std::vector<std::pair<Path, Positions>> optimizers_;
  std::vector<TorchLeaf> out_;
};

}  // namespace

absl::StatusOr<std::vector<TorchLeaf>> UnshardXla(const pickle::Graph& graph,
                                                  std::vector<TorchLeaf> leaves) {
  Unsharder unsharder(MostVisits(graph));
  SK_RETURN_IF_ERROR(unsharder.ReadMetadata(graph.root->Entry("shard_metadata")));
  return unsharder.Run(std::move(leaves));
}

}  // namespace shardkeep

#include "shardkeep/dcp/state/flat_state.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {
namespace {

absl::Status TooDeep() {
  return absl::InvalidArgumentError(absl::StrCat("it is nested more than ", kMaxDepth, " deep"));
}

// Returns whether two elements of `view` may have one address. The test is cautious: it is also
// true for some exotic strides that do not overlap.
bool MayOverlap(const View& view) {
  absl::InlinedVector<std::pair<int64_t, int64_t>, 4> axes;
  for (size_t d = 0; d < view.shape.size(); ++d) {
    if (view.shape[d] == 0) return false;
    if (view.shape[d] > 1) axes.emplace_back(view.strides[d], view.shape[d]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (stride <= reach) return true;
    reach += stride * (extent - 1);
  }
  return false;
}

Key PositionIn(const State& sequence, int64_t position) {
  return {sequence.As<List>() != nullptr ? Key::Kind::kListIndex : Key::Kind::kTupleIndex,
          position};
}

// Fills a FlatState in two steps: OpenObjects, and then Visit. After an error in either, path() is
// the key at which the error happened.
class Flattener {
 public:
  Flattener(const FlatState::Context& context, FlatState& flat) : context_(context), flat_(flat) {}

  // Asks the objects for their states. Ranks may have built their maps in different orders, and an
  // object may run collectives, so the order is that of the keys.
  absl::Status OpenObjects(const State& node, size_t depth) {
    std::vector<Unopened> found;
    FindObjects(node, depth, found);
    std::ranges::sort(found, Precedes, &Unopened::path);
    // The later objects have their turns after a failure too, since other ranks may wait in theirs.
    absl::Status failure;
    Path where;
    for (const Unopened& unopened : found) {
      path_ = unopened.path;
      const absl::Status status = Guarded([&] { return Open(unopened); });
      if (failure.ok() && !status.ok()) where = path_;
      failure.Update(status);
    }
    path_ = std::move(where);
    return failure;
  }

  // Lists the leaves, in the order of the state.
  absl::Status Visit(const State& node, size_t depth) {
    if (depth > kMaxDepth) return TooDeep();
    if (node.As<State::Object>() != nullptr) return VisitObject(*opened_.at(&node), depth);
    const Map* map = node.As<Map>();
    if (path_.empty() && context_.inside == nullptr && map == nullptr) {
      return absl::InvalidArgumentError("the state must be a map, or an object whose state is one");
    }
    if (map != nullptr && !map->empty()) {
      MakeRoom(map->size());
      for (const auto& [key, item] : *map) SK_RETURN_IF_ERROR(VisitChild(key, item, depth));
      return absl::OkStatus();
    }
    if (const auto* items = node.items(); items != nullptr && !node.is_plain()) {
      for (int64_t i = 0; i < std::ssize(*items); ++i) {
        SK_RETURN_IF_ERROR(VisitChild(PositionIn(node, i), (*items)[i], depth));
      }
      return absl::OkStatus();
    }
    return AddLeaf(node);
  }

  const Path& path() const { return path_; }

 private:
  struct Unopened {
    Path path;
    const State* holder = nullptr;
    size_t depth = 0;
  };

  absl::Status Open(const Unopened& unopened) {
    const State::Object& object = *unopened.holder->As<State::Object>();
    if (object == nullptr) return absl::InvalidArgumentError("the stateful object is null");
    FlatState::Object& opened = flat_.objects.emplace_back(FlatState::Object{path_, object.get()});
    opened_[unopened.holder] = &opened;
    absl::StatusOr<State> state = context_.expand(unopened.path, *object);
    if (!state.ok()) return AsUserError(state.status());
    opened.state = *std::move(state);
    absl::StatusOr<Remarks> remarks = object->Remark();
    if (!remarks.ok()) return AsUserError(remarks.status());
    opened.remarks = *std::move(remarks);
    return OpenObjects(opened.state, unopened.depth + 1);
  }

  // Lists the outermost stateful objects under `node`. Skips what is nested too deeply, which Visit
  // then refuses.
  void FindObjects(const State& node, size_t depth, std::vector<Unopened>& found) {
    if (depth > kMaxDepth) return;
    const auto search = [&](const Key& key, const State& child) {
      if (child.As<Map>() == nullptr && child.items() == nullptr &&
          child.As<State::Object>() == nullptr) {
        return;
      }
      path_.push_back(key);
      if (!context_.skip || !context_.skip(path_)) FindObjects(child, depth + 1, found);
      path_.pop_back();
    };
    if (node.As<State::Object>() != nullptr) {
      found.push_back({path_, &node, depth});
    } else if (const Map* map = node.As<Map>()) {
      for (const auto& [key, item] : *map) search(key, item);
    } else if (const auto* items = node.items(); items != nullptr && !node.is_plain()) {
      for (int64_t i = 0; i < std::ssize(*items); ++i) search(PositionIn(node, i), (*items)[i]);
    }
  }

  // Reserves room for `more` leaves. Growing a step at a time would move thousands of large leaves
  // again and again.
  void MakeRoom(size_t more) {
    std::vector<Leaf>& leaves = flat_.leaves;
    if (leaves.size() + more <= leaves.capacity()) return;
    leaves.reserve(std::max(leaves.size() + more, 2 * leaves.capacity()));
    by_address_.reserve(leaves.capacity());
  }

  absl::Status VisitChild(const Key& key, const State& child, size_t depth) {
    path_.push_back(key);
    if (!context_.skip || !context_.skip(path_)) SK_RETURN_IF_ERROR(Visit(child, depth + 1));
    path_.pop_back();
    return absl::OkStatus();
  }

  absl::Status VisitObject(FlatState::Object& opened, size_t depth) {
    // An object that wants nothing, such as a pipeline stage without parameters, gets no leaf. As a
    // leaf, its empty map would be filled with what other ranks saved.
    const Map* map = opened.state.As<Map>();
    if (context_.access == Access::kWrite && map != nullptr && map->empty())
      return absl::OkStatus();
    opened.leaves.start = std::ssize(flat_.leaves);
    SK_RETURN_IF_ERROR(Visit(opened.state, depth + 1));
    opened.leaves.stop = std::ssize(flat_.leaves);
    const std::vector<std::string>& names = opened.remarks.buffers;
    const absl::flat_hash_set<std::string> buffers(names.begin(), names.end());
    for (int64_t i = opened.leaves.start; !buffers.empty() && i < opened.leaves.stop; ++i) {
      Leaf& leaf = flat_.leaves[i];
      leaf.is_buffer |=
          leaf.path.size() > path_.size() && buffers.contains(leaf.path[path_.size()].name());
    }
    return absl::OkStatus();
  }

  absl::Status AddLeaf(const State& node) {
    Leaf& leaf = flat_.leaves.emplace_back(Leaf{.path = path_, .node = &node});
    const DTensor* sharded = node.As<DTensor>();
    if (context_.inside != nullptr && (sharded != nullptr || node.As<PerRank>() != nullptr)) {
      return absl::InvalidArgumentError("a PerRank cannot hold a DTensor or another PerRank");
    }
    if (node.As<PerRank>() != nullptr) leaf.kind = EntryKind::kPerRank;
    const auto* plain = node.As<State::Tensor>();
    if (sharded == nullptr && plain == nullptr) return absl::OkStatus();

    leaf.kind = EntryKind::kTensor;
    leaf.array = sharded != nullptr ? sharded->array().get() : plain->get();
    SK_ASSIGN_OR_RETURN(leaf.view, ViewOf(leaf.array));
    const View& view = leaf.view;
    if (sharded != nullptr) {
      leaf.sharding = &sharded->sharding();
      SK_RETURN_IF_ERROR(AddShards(*leaf.sharding, view, leaf));
      SK_RETURN_IF_ERROR(AddFurtherParts(*sharded, leaf));
    } else {
      SK_RETURN_IF_ERROR(CheckShape(view.shape));
      if (Volume(view.shape) > 0) {
        leaf.regions.push_back(
            {Box::Whole(view.shape), view.data, view.dtype, view.strides, view.device});
      }
    }
    FindTie(leaf);
    return absl::OkStatus();
  }

  absl::StatusOr<View> ViewOf(const Array* array) const {
    if (array == nullptr) return absl::InvalidArgumentError("the tensor is null");
    SK_ASSIGN_OR_RETURN(View view, array->Open(context_.access));
    if (context_.access == Access::kWrite && MayOverlap(view)) {
      return absl::InvalidArgumentError("its elements share memory, as after expand(). Clone it");
    }
    return view;
  }

  absl::Status AddFurtherParts(const DTensor& tensor, Leaf& leaf) const {
    for (const DTensor& part : tensor.added()) {
      const Array* array = part.array().get();
      SK_ASSIGN_OR_RETURN(View view, ViewOf(array));
      if (view.dtype != leaf.view.dtype || view.device != leaf.view.device ||
          part.sharding().shape() != leaf.shape()) {
        return absl::InvalidArgumentError("its parts differ in dtype, device or whole shape");
      }
      if (part.sharding().mesh_layout() != nullptr || leaf.sharding->mesh_layout() != nullptr) {
        return absl::InvalidArgumentError("a tensor on a mesh cannot have further parts");
      }
      SK_RETURN_IF_ERROR(AddShards(part.sharding(), view, leaf));
      leaf.further.emplace_back(array, std::move(view));
      SK_RETURN_IF_ERROR(AddFurtherParts(part, leaf));
    }
    return absl::OkStatus();
  }

  absl::Status AddShards(const Sharding& sharding, const View& view, Leaf& leaf) const {
    SK_ASSIGN_OR_RETURN(auto parts, sharding.Parts(context_.rank, view.shape, view.strides));
    if (const MeshLayout* layout = sharding.mesh_layout();
        layout != nullptr && layout->mesh.highest_rank() >= context_.world_size) {
      return absl::InvalidArgumentError(
          absl::StrCat("its mesh has rank ", layout->mesh.highest_rank(),
                       ", and the job's ranks end at ", context_.world_size - 1));
    }
    for (Sharding::Part& part : parts) {
      leaf.regions.push_back({std::move(part.box), view.data + part.start * SizeOf(view.dtype),
                              view.dtype, std::move(part.strides), view.device});
    }
    return absl::OkStatus();
  }

  // Sets `leaf.tied_to` if an earlier leaf is the same tensor. Empty tensors all have a null
  // address, and temporary copies have addresses of their own, so those are tied only by being one
  // object.
  void FindTie(Leaf& leaf) {
    const bool by_address = !leaf.regions.empty() && leaf.view.copy == nullptr;
    auto& earlier = by_address_[by_address ? leaf.regions[0].data : leaf.view.identity];
    for (const int number : earlier) {
      const Leaf& other = flat_.leaves[number];
      if (other.view.dtype == leaf.view.dtype && other.shape() == leaf.shape() &&
          std::ranges::equal(other.regions, leaf.regions, [&](const Region& a, const Region& b) {
            return by_address ? a == b : a.box == b.box;
          })) {
        leaf.tied_to = number;
        return;
      }
    }
    earlier.push_back(static_cast<int>(flat_.leaves.size()) - 1);
  }

  const FlatState::Context& context_;
  FlatState& flat_;
  Path path_;
  absl::flat_hash_map<const State*, FlatState::Object*> opened_;
  absl::flat_hash_map<const void*, absl::InlinedVector<int, 1>> by_address_;
};

// Makes each GPU's copies wait for the caller's streams, and sets `flat.device`. Must run after
// every object has given its state, because an object may put work on the streams.
absl::Status FollowStreams(FlatState& flat) {
  for (const Leaf& leaf : flat.leaves) {
    const View& view = leaf.view;
    if (view.device == nullptr || !flat.streams.emplace(view.device, view.stream).second) continue;
    SK_RETURN_IF_ERROR(view.device->Follow(view.stream));
    if (flat.device == nullptr) flat.device = view.device;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FlatState> FlatState::Make(const State& root, const Context& context) {
  FlatState flat{.root = &root, .inside = context.inside};
  Flattener flattener(context, flat);
  const absl::Status status = Guarded([&] {
    SK_RETURN_IF_ERROR(flattener.OpenObjects(root, 0));
    return flattener.Visit(root, 0);
  });
  if (status.ok()) {
    SK_RETURN_IF_ERROR(FollowStreams(flat));
    return flat;
  }
  const Path where = Under(context.inside, flattener.path());
  return where.empty() ? status : Within(Quoted(where), status);
}

absl::Status AsUserError(const absl::Status& status) {
  if (!absl::IsNotFound(status) && !absl::IsAborted(status) && !absl::IsDataLoss(status)) {
    return status;
  }
  return absl::FailedPreconditionError(status.message());
}

Path Under(const Path* base, const Path& path) {
  Path whole = base == nullptr ? Path() : *base;
  whole.insert(whole.end(), path.begin(), path.end());
  return whole;
}

}  // namespace shardkeep

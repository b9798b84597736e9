#include "shardkeep/dcp/state/captured_state.h"

#include <algorithm>
#include <stdexcept>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/copier.h"

namespace shardkeep {
namespace {

bool IsEmptyContainer(const State& node) {
  return node.As<Map>() != nullptr || (node.items() != nullptr && node.items()->empty());
}

}  // namespace

absl::StatusOr<CapturedState> CapturedState::TakeLeaves(const State& state, int rank,
                                                        int world_size, const Path* inside) {
  const auto capture = [](const Path& /*path*/, Stateful& object) { return object.Capture(); };
  CapturedState captured;
  SK_ASSIGN_OR_RETURN(captured.flat_,
                      FlatState::Make(state, {rank, world_size, Access::kRead, capture, inside}));
  std::vector<Leaf>& leaves = captured.flat_.leaves;
  // An empty state has no leaves, rather than one that is the root.
  if (inside == nullptr && leaves[0].path.empty()) leaves.clear();
  captured.bytes_.resize(leaves.size());
  for (int i = 0; i < std::ssize(leaves); ++i) {
    const Leaf& leaf = leaves[i];
    if (leaf.kind != EntryKind::kValue) continue;
    auto encoded = EncodeValue(*leaf.node);
    if (!encoded.ok()) return Within(Quoted(Under(inside, leaf.path)), encoded.status());
    captured.bytes_[i] = *std::move(encoded);
  }
  return captured;
}

absl::Status CapturedState::AddSubtree(int leaf, int64_t key, const State& value) {
  // A PerRank holds no DTensor, so the rank and the world size do not matter.
  SK_ASSIGN_OR_RETURN(CapturedState taken, TakeLeaves(value, 0, 1, &flat_.leaves[leaf].path));
  if (flat_.device == nullptr) flat_.device = taken.device();
  subtrees_[leaf][key] = std::make_unique<CapturedState>(std::move(taken));
  return absl::OkStatus();
}

std::vector<int> CapturedState::PerRankLeaves() const {
  std::vector<int> found;
  for (int i = 0; i < std::ssize(leaves()); ++i) {
    if (leaves()[i].kind == EntryKind::kPerRank) found.push_back(i);
  }
  std::ranges::sort(found, Precedes, [&](int i) -> const Path& { return leaves()[i].path; });
  return found;
}

bool CapturedState::HasPickles(int leaf) const {
  if (leaves()[leaf].kind == EntryKind::kTensor) return false;
  if (leaves()[leaf].kind == EntryKind::kPerRank) {
    return std::ranges::any_of(subtrees(leaf),
                               [](const auto& item) { return item.second->HasPickles(); });
  }
  const auto stop = [](const Typed& /*found*/) { return absl::CancelledError(); };
  return !ForEachPickle(*leaves()[leaf].node, stop).ok();
}

bool CapturedState::HasPickles() const {
  for (int i = 0; i < std::ssize(leaves()); ++i) {
    if (HasPickles(i)) return true;
  }
  return false;
}

std::vector<Note> CapturedState::Notes() const {
  std::vector<Note> notes;
  for (const FlatState::Object& opened : flat_.objects) {
    for (const auto& [path, topic, value] : opened.remarks.notes) {
      notes.push_back({Under(&opened.path, path), topic, value});
    }
  }
  return notes;
}

absl::StatusOr<CapturedState> CapturedState::Take(const State& state, int rank, int world_size) {
  SK_ASSIGN_OR_RETURN(CapturedState captured, TakeLeaves(state, rank, world_size, nullptr));
  for (const int i : captured.PerRankLeaves()) {
    const auto* own = captured.leaves()[i].node->As<PerRank>();
    SK_RETURN_IF_ERROR(captured.AddSubtree(i, 0, own->value()));
    captured.bytes_[i] = EncodedValue(EncodeCatalog(captured.subtree(i).AsWhole()));
  }
  return captured;
}

absl::StatusOr<CapturedState> CapturedState::TakeFull(const State& full) {
  SK_ASSIGN_OR_RETURN(CapturedState captured, TakeLeaves(full, 0, kMaxRanks, nullptr));
  for (int i = 0; i < std::ssize(captured.leaves()); ++i) {
    const Leaf& leaf = captured.leaves()[i];
    const auto refuse = [&](const char* reason) {
      return Within(Quoted(leaf.path), absl::InvalidArgumentError(reason));
    };
    if (leaf.sharding != nullptr) return refuse("it is a DTensor. Use Reshard for those");
    const auto* own = leaf.node->As<PerRank>();
    if (own == nullptr) continue;
    if (own->all().empty()) return refuse("the PerRank needs the ranks' values in all()");
    for (const auto& [key, value] : own->all()) {
      if (key.kind() != Key::Kind::kNumber) return refuse("the keys of all() must be integers");
      SK_RETURN_IF_ERROR(captured.AddSubtree(i, key.number(), value));
    }
  }
  return captured;
}

bool CapturedState::HasLentBytes() const {
  for (const auto& [leaf, by_key] : subtrees_) {
    for (const auto& [key, inner] : by_key) {
      if (inner->HasLentBytes()) return true;
    }
  }
  return std::ranges::any_of(bytes_, &EncodedValue::has_lent);
}

std::vector<FlatState*> CapturedState::FlatStates() {
  std::vector<FlatState*> states = {&flat_};
  for (auto& [leaf, by_key] : subtrees_) {
    for (auto& [key, subtree] : by_key) states.push_back(&subtree->flat_);
  }
  return states;
}

Catalog CapturedState::AsWhole() const {
  const auto copies = std::make_shared<const Copies>(Copies{{Layout(0)}, {}});
  Catalog catalog{.quirks = {.free_of_pickles = !HasPickles()}, .notes = Notes()};
  catalog.entries.reserve(flat_.leaves.size());
  for (const Leaf& leaf : flat_.leaves) {
    catalog.entries.push_back(
        {leaf.path, leaf.kind, leaf.view.dtype, leaf.shape(), leaf.tied_to, copies, {}});
  }
  return catalog;
}

Description CapturedState::Describe() const {
  std::vector<LeafSpec> specs;
  specs.reserve(flat_.leaves.size());
  for (int i = 0; i < std::ssize(leaves()); ++i) {
    const Leaf& leaf = leaves()[i];
    LeafSpec& spec = specs.emplace_back(LeafSpec{.path = leaf.path,
                                                 .kind = leaf.kind,
                                                 .dtype = leaf.view.dtype,
                                                 .shape = leaf.shape(),
                                                 .tied_to = leaf.tied_to,
                                                 .is_buffer = leaf.is_buffer,
                                                 .has_pickles = HasPickles(i),
                                                 .empty_container = IsEmptyContainer(*leaf.node)});
    if (const auto* own = leaf.node->As<PerRank>()) spec.key = own->key();
    if (leaf.sharding == nullptr) continue;
    spec.on_mesh = leaf.sharding->mesh_layout();
    if (spec.on_mesh != nullptr) continue;
    spec.boxes.emplace();
    for (const Region& region : leaf.regions) spec.boxes->push_back(region.box);
  }
  return DescribeLeaves(specs, Notes());
}

void CapturedState::AddParts(int entry, std::vector<Record>& records,
                             std::vector<RecordData>& data_of_records) const {
  for (int k = 0; k < std::ssize(flat_.leaves); ++k) {
    const Leaf& leaf = flat_.leaves[k];
    if (leaf.tied_to >= 0) continue;
    const Region* region = leaf.regions.empty() ? nullptr : leaf.regions.data();
    const int64_t size = region != nullptr ? region->bytes() : bytes_[k].size();
    records.push_back({entry, k + 1, Box(), size});
    data_of_records.push_back(
        {region, &bytes_[k], region == nullptr ? !bytes_[k].has_lent() : leaf.steady});
  }
}

std::unique_ptr<CapturedState::Output> CapturedState::Prepare(
    const std::vector<Write>& writes, const std::vector<int>& leaf_of_entry) const {
  auto output = std::make_unique<Output>();
  std::vector<Record>& records = output->records;
  std::vector<RecordData> data_of_records;
  records.reserve(writes.size());
  data_of_records.reserve(writes.size());
  // Writes mostly follow the order of the regions, so each search starts where the last ended.
  size_t cursor = 0;
  for (const auto& [entry, box] : writes) {
    const int number = leaf_of_entry[entry];
    const Leaf& leaf = flat_.leaves.at(number);
    if (leaf.kind != EntryKind::kTensor) {
      records.push_back({entry, 0, Box(), bytes_[number].size()});
      data_of_records.push_back({nullptr, &bytes_[number], !bytes_[number].has_lent()});
      if (leaf.kind == EntryKind::kPerRank)
        subtree(number).AddParts(entry, records, data_of_records);
      continue;
    }
    const Region* region = nullptr;
    for (size_t tried = 0; region == nullptr && tried < leaf.regions.size(); ++tried) {
      const Region& next = leaf.regions[cursor % leaf.regions.size()];
      if (Intersect(next.box, box) == box) {
        region = &next;
      } else {
        ++cursor;
      }
    }
    if (region == nullptr)
      throw std::logic_error("the plan has a box that this rank does not hold");
    records.push_back({entry, 0, box, box.Volume() * SizeOf(region->dtype)});
    data_of_records.push_back({region, nullptr, leaf.steady});
  }

  for (size_t i = 0; i < records.size(); ++i) {
    output->steady.push_back(data_of_records[i].steady);
    output->of_tensor.push_back(data_of_records[i].region != nullptr && records[i].part == 0);
  }
  const Record* const first = records.data();
  const auto data = std::make_shared<const std::vector<RecordData>>(std::move(data_of_records));
  const auto find = [=](const Record& record, Range bytes) -> const std::byte* {
    const Region* region = (*data)[&record - first].region;
    if (region == nullptr || region->device != nullptr) return nullptr;
    const Box& piece = record.part == 0 ? record.box : region->box;
    return IsPacked(piece.shape, region->strides) ? region->At(piece.offset) + bytes.start
                                                  : nullptr;
  };
  // Copies the fragments that lie on GPUs if there is a `copier`, and otherwise the others.
  const auto copy = [=](std::span<const Fragment> fragments, Copier* copier, Reuse reuse) {
    for (const auto& [record, bytes, out] : fragments) {
      const auto& [region, encoded, steady] = (*data)[record - first];
      if ((region != nullptr && region->device != nullptr) != (copier != nullptr)) continue;
      if (region == nullptr) {
        encoded->CopyTo(bytes, out);
        continue;
      }
      const int64_t size = SizeOf(region->dtype);
      const Box& piece = record->part == 0 ? record->box : region->box;
      const Range elements{bytes.start / size, bytes.stop / size};
      if (copier == nullptr) {
        Pack(*region, piece, elements, out, reuse);
      } else {
        SK_RETURN_IF_ERROR(copier->Pack(*region, piece, elements, out));
      }
    }
    return absl::OkStatus();
  };
  output->source = {
      .fill = [=](auto fragments, Reuse reuse) { return copy(fragments, nullptr, reuse); },
      .device = device(),
      .fetch = [=](auto fragments,
                   Copier& copier) { return copy(fragments, &copier, Reuse::kLater); },
      .find = find};
  return output;
}

}  // namespace shardkeep

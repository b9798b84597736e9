#include "shardkeep/dcp/load/source/live_state.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/exchange/waves.h"

namespace shardkeep {
namespace {

// Returns the range of addresses from the first byte of a region to its last.
Range AddressesOf(const Region& region) {
  const auto start = reinterpret_cast<int64_t>(region.data);
  return {start, start + Reach(region.box.shape, region.strides) * SizeOf(region.dtype)};
}

// Returns whether the elements of `box` have the same addresses and dtype in two regions.
bool Coincide(const Box& box, const Region& a, const Region& b) {
  for (size_t d = 0; d < box.shape.size(); ++d) {
    if (box.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return a.dtype == b.dtype && a.At(box.offset) == b.At(box.offset);
}

// Returns `ranges` sorted, with those that overlap or touch joined.
std::vector<Range> Joined(std::vector<Range> ranges) {
  std::ranges::sort(ranges, {}, &Range::start);
  std::vector<Range> joined;
  for (const Range& range : ranges) {
    if (joined.empty() || joined.back().stop < range.start) joined.push_back(range);
    joined.back().stop = std::max(joined.back().stop, range.stop);
  }
  return joined;
}

}  // namespace

LiveState::~LiveState() {
  if (!operation_.abandoned() || captured_ == nullptr) return;
  operation_.RetainIfAbandoned(captured_);
  operation_.RetainIfAbandoned(std::make_shared<State>(state_));
}

absl::StatusOr<std::unique_ptr<LiveState>> LiveState::OfRanks(Operation& operation,
                                                              const State& state,
                                                              const ReplicaRules& rules) {
  auto live = std::make_unique<LiveState>(operation, state);
  SK_RETURN_IF_ERROR(operation.Away([&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(CapturedState taken,
                        CapturedState::Take(state, operation.rank(), operation.size()));
    live->captured_ = std::make_shared<CapturedState>(std::move(taken));
    return absl::OkStatus();
  }));
  SK_RETURN_IF_ERROR(
      AgreeOnPlan(operation, *live->captured_, rules, operation.session().live_plan));
  SavePlan& plan = *operation.session().live_plan;
  live->plan_ = operation.session().live_plan;
  if (!plan.catalog) {
    SK_ASSIGN_OR_RETURN(plan.catalog,
                        operation.WorkWithResult([&] { return DecodeCatalog(plan.encoded); }));
  }
  const Catalog& catalog = *plan.catalog;

  Subtrees subtrees;
  for (const Write& write : plan.writes) {
    const Entry& entry = catalog.entries[write.entry];
    if (!IsSharedAhead(entry)) continue;
    const int leaf = plan.leaf_of_entry[write.entry];
    subtrees[{write.entry, CopyHeldBy(entry, operation.rank())}] = live->captured_->bytes(leaf);
    if (entry.kind != EntryKind::kPerRank) continue;
    live->subtrees_[{write.entry, operation.rank()}] = &live->captured_->subtree(leaf);
  }
  SK_ASSIGN_OR_RETURN(LoadSource source, LoadSource::Remote(operation, catalog, subtrees));
  live->source_ = std::make_unique<LoadSource>(std::move(source));
  return live;
}

absl::Status LiveState::DescribeFull(Subtrees& subtrees) {
  SK_ASSIGN_OR_RETURN(CapturedState taken, CapturedState::TakeFull(state_));
  captured_ = std::make_shared<CapturedState>(std::move(taken));
  catalog_ = captured_->AsWhole();
  catalog_.world_size = operation_.size();
  for (int e = 0; e < std::ssize(catalog_.entries); ++e) {
    if (IsParamGroups(catalog_.entries[e])) subtrees[{e, 0}] = captured_->bytes(e);
    if (catalog_.entries[e].kind != EntryKind::kPerRank) continue;
    // If every key is a valid rank, each value counts as written by the rank of its key.
    const auto& all = captured_->subtrees(e);
    const bool ranks = all.begin()->first >= 0 && all.rbegin()->first < operation_.size();
    Copies copies;
    for (const auto& [key, subtree] : all) {
      const auto copy = static_cast<int>(copies.keys.size());
      const int writer = ranks ? static_cast<int>(key) : copy;
      copies.layouts.emplace_back(writer);
      copies.keys.push_back(key);
      subtrees[{e, copy}] = EncodeCatalog(subtree->AsWhole());
      subtrees_[{e, writer}] = subtree.get();
    }
    catalog_.entries[e].copies = std::make_shared<const Copies>(std::move(copies));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<LiveState>> LiveState::OfRank0(Operation& operation,
                                                              const State& full) {
  auto live = std::make_unique<LiveState>(operation, full);
  Subtrees subtrees;
  if (operation.rank() == 0) {
    SK_RETURN_IF_ERROR(
        operation.Away([&] { return Within("the full state", live->DescribeFull(subtrees)); }));
  }
  SK_ASSIGN_OR_RETURN(Catalog shared, ShareCatalog(operation, &live->catalog_));
  if (operation.rank() != 0) live->catalog_ = std::move(shared);
  SK_ASSIGN_OR_RETURN(LoadSource source, LoadSource::Remote(operation, live->catalog_, subtrees));
  live->source_ = std::make_unique<LoadSource>(std::move(source));
  return live;
}

std::pair<const CapturedState*, int> LiveState::LeafFor(const ReadRequest& request) const {
  if (request.part > 0) {
    const auto found = subtrees_.find({request.entry, request.writer});
    return {found == subtrees_.end() ? nullptr : found->second, request.part - 1};
  }
  const int entry = catalog().StoredAs(request.entry);
  const int leaf = plan_ != nullptr ? plan_->leaf_of_entry[entry] : entry;
  return {leaf < 0 ? nullptr : captured_.get(), leaf};
}

const Region* LiveState::RegionFor(const ReadRequest& request, const Box& box) const {
  const auto [captured, leaf] = LeafFor(request);
  if (captured == nullptr) return nullptr;
  const auto& regions = captured->leaves()[leaf].regions;
  const auto* found = std::ranges::find_if(
      regions, [&](const Region& region) { return Intersect(region.box, box) == box; });
  return found == regions.end() ? nullptr : found;
}

absl::Status LiveState::SettleOverlaps(std::vector<ReadRequest>& requests) const {
  if (captured_ == nullptr) return absl::OkStatus();
  std::vector<Range> held;
  const auto add = [&](const CapturedState& captured) {
    for (const Leaf& leaf : captured.leaves()) {
      for (const Region& region : leaf.regions) held.push_back(AddressesOf(region));
    }
  };
  add(*captured_);
  for (const auto& [key, subtree] : subtrees_) add(*subtree);
  held = Joined(std::move(held));

  absl::Status status;
  std::erase_if(requests, [&](const ReadRequest& request) {
    if (request.bytes != nullptr) return false;
    const Box box = request.Wanted();
    const Range wanted = AddressesOf(request.into.Part(box));
    const auto next = std::ranges::upper_bound(held, wanted.start, {}, &Range::stop);
    if (next == held.end() || next->start >= wanted.stop) return false;
    const Region* own = RegionFor(request, box);
    const Entry& entry = catalog().entries[request.entry];
    if (own != nullptr && Coincide(box, *own, request.into) &&
        (!entry.differs() || request.writer == operation_.rank())) {
      return true;
    }
    status.Update(absl::InvalidArgumentError(absl::StrCat(
        "the tensor for ", Quoted(entry.path),
        " shares memory with the source, which would change as it is read. Clone it")));
    return false;
  });
  return status;
}

int64_t LiveState::WaveKey(const ReadRequest& request) const {
  return WaveKeyByEntry(request, operation_.size());
}

absl::StatusOr<Routes> LiveState::Route(Operation& operation,
                                        std::span<const ReadRequest> requests) {
  // A rank that has a declared replica of what it wants serves itself, instead of asking the rank
  // that would write the piece.
  const auto has_replica = [&](const ReadRequest& request) {
    const Entry& entry = catalog().entries[request.entry];
    const Layout& layout = entry.copies->layouts[0];
    return entry.kind == EntryKind::kTensor && !entry.differs() && layout.on_mesh() != nullptr &&
           layout.on_mesh()->ReplicaCount() > 1 && layout.Includes(operation.rank()) &&
           RegionFor(request, request.Wanted()) != nullptr;
  };
  Routes routes;
  for (int r = 0; r < std::ssize(requests); ++r) {
    const ReadRequest& request = requests[r];
    const int server = plan_ == nullptr       ? 0
                       : has_replica(request) ? operation.rank()
                                              : request.writer;
    routes[server].push_back(r);
  }
  return routes;
}

absl::StatusOr<std::vector<Batch>> LiveState::Accept(std::span<Order> orders) {
  regions_.clear();
  regions_.reserve(orders.size());
  // All the data is in memory already, so the orders form one batch.
  std::vector<Batch> batches(1);
  for (auto& [request, unsized] : orders) {
    if (unsized) {
      const auto [captured, leaf] = LeafFor(request);
      const std::string& bytes = captured->bytes(leaf);
      request.WantBytes(std::ssize(bytes));
      regions_.push_back(Region::Packed(
          request.piece, reinterpret_cast<std::byte*>(const_cast<char*>(bytes.data())),
          request.dtype));
    } else if (const Region* region = RegionFor(request, request.into.box)) {
      regions_.push_back(*region);
    } else {
      return absl::InternalError("the plan has a box that this rank does not hold");
    }
    batches[0].push_back({static_cast<int>(regions_.size()) - 1, {0, request.into.box.Volume()}});
  }
  return batches;
}

Region LiveState::Find(const Portion& portion, const Box& box, std::byte* /*buffer*/) const {
  return regions_[portion.order].Part(box);
}

}  // namespace shardkeep

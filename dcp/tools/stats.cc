#include "shardkeep/dcp/tools/stats.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/dcp/tools/numbers.h"

namespace shardkeep {
namespace {

// The reads of about this many pieces are planned at a time.
constexpr size_t kRequestsAtOnce = 16 << 10;

// The statistics that one rank has of the stored tensor number `tensor`.
struct PartialStats {
  size_t tensor = 0;
  Stats stats;
};

class Summation {
 public:
  explicit Summation(CheckpointReader& checkpoint) : checkpoint_(checkpoint) {}

  // Returns the key of each tensor in an entry, with the number of its stored tensor.
  absl::StatusOr<std::vector<std::pair<std::string, size_t>>> Add(int e) {
    const Entry& entry = checkpoint_.catalog().entries[e];
    std::vector<std::pair<std::string, size_t>> named;
    const auto add = [&](std::string key, const LeafRef& tensor) {
      if (tensor.leaf->kind != EntryKind::kTensor || !HasNumbers(tensor.leaf->dtype)) return;
      const auto [known, is_new] = numbers_.try_emplace(
          {checkpoint_.catalog().StoredAs(e), tensor.copy, tensor.part}, tensors_.size());
      if (is_new) tensors_.push_back(tensor);
      named.emplace_back(std::move(key), known->second);
    };
    for (int copy = 0; copy < std::ssize(entry.copies->layouts); ++copy) {
      const LeafRef stored = LeafRef::Of(checkpoint_, e, copy);
      add(stored.Name(), stored);
      if (entry.kind != EntryKind::kPerRank) continue;
      SK_ASSIGN_OR_RETURN(subtrees_.emplace_back(), stored.ReadSubtree());
      for (int k = 0; k < std::ssize(subtrees_.back().entries); ++k) {
        const Path& path = subtrees_.back().entries[k].path;
        add(absl::StrCat(stored.Name(), path.empty() ? "" : ".", Dotted(path)),
            stored.Inside(subtrees_.back(), k));
      }
    }
    return named;
  }

  size_t size() const { return tensors_.size(); }

  // Lays the tensors' bytes end to end, and reads this rank's stretch of them.
  absl::StatusOr<std::vector<PartialStats>> ReadShare(Workers& workers, int rank, int ranks) {
    int64_t total = 0;
    for (const LeafRef& tensor : tensors_) total += tensor.leaf->bytes();
    const Range mine = Chunk(total, ranks, rank);
    unplanned_ = mine.size();
    workers.Expect(unplanned_);
    int64_t offset = 0;
    for (size_t t = 0; t < tensors_.size(); ++t) {
      const int64_t start = std::exchange(offset, offset + tensors_[t].leaf->bytes());
      if (offset <= std::max(start, mine.start) || start >= mine.stop) continue;
      partials_.push_back({t});
      SK_RETURN_IF_ERROR(Request(tensors_[t], {mine.start - start, mine.stop - start}, workers));
    }
    SK_RETURN_IF_ERROR(Read(workers, true));
    return std::move(partials_);
  }

 private:
  // Requests the elements that start within `bytes` of the tensor, whose pieces count in the order
  // in which they are stored.
  absl::Status Request(const LeafRef& tensor, Range bytes, Workers& workers) {
    const Entry& leaf = *tensor.leaf;
    const int64_t size = SizeOf(leaf.dtype);
    Range elements{CeilDiv(std::max<int64_t>(bytes.start, 0), size), CeilDiv(bytes.stop, size)};
    const int copy = tensor.part == 0 ? tensor.copy : 0;
    for (const Piece& piece : PiecesToRead(leaf, copy, Box::Whole(leaf.shape))) {
      const int64_t volume = piece.box.Volume();
      const Range own{std::max<int64_t>(elements.start, 0), std::min(elements.stop, volume)};
      elements = {elements.start - volume, elements.stop - volume};
      if (own.size() <= 0) continue;
      for (const Box& run : FlatRangeBoxes(piece.box, own)) {
        SK_RETURN_IF_ERROR(
            tensor.Request(Region::Packed(run, nullptr, leaf.dtype), false, requests_));
      }
      owners_.resize(requests_.size(), partials_.size() - 1);
      if (requests_.size() >= kRequestsAtOnce) SK_RETURN_IF_ERROR(Read(workers, false));
    }
    return absl::OkStatus();
  }

  absl::Status Read(Workers& workers, bool is_last) {
    SK_ASSIGN_OR_RETURN(const ReadPlan plan, PlanReads(checkpoint_, requests_));
    // Whole blocks are read, which come to a little more than the tensors' bytes.
    int64_t wanted = 0;
    for (const Segment& segment : plan.segments) wanted += segment.bytes.size();
    workers.Expect(plan.bytes - (is_last ? unplanned_ : wanted));
    unplanned_ -= wanted;
    std::mutex mutex;
    const auto add = [&](const ReadRequest& request, std::span<const std::byte> elements) {
      const Stats stats = Summarize(request.dtype, elements);
      const std::scoped_lock lock(mutex);
      partials_[owners_[&request - requests_.data()]].stats.Add(stats);
    };
    SK_RETURN_IF_ERROR(ViewInParallel(checkpoint_, plan, workers, add));
    requests_.clear();
    owners_.clear();
    return absl::OkStatus();
  }

  CheckpointReader& checkpoint_;
  std::deque<Catalog> subtrees_;
  // The distinct stored tensors, and the number of each by its entry, copy and part.
  std::vector<LeafRef> tensors_;
  std::map<std::tuple<int, int, int>, size_t> numbers_;
  std::vector<PartialStats> partials_;
  // How many bytes of this rank's stretch no read has been planned for.
  int64_t unplanned_ = 0;
  // The requests that are yet to be read, and for each its position in `partials_`.
  std::vector<ReadRequest> requests_;
  std::vector<size_t> owners_;
};

}  // namespace

absl::StatusOr<std::vector<std::vector<TensorStats>>> StatsOfEntries(Operation& operation,
                                                                     CheckpointReader& checkpoint,
                                                                     std::span<const int> entries) {
  Summation summation(checkpoint);
  std::vector<std::vector<std::pair<std::string, size_t>>> named;
  const auto read = [&]() -> absl::StatusOr<std::vector<PartialStats>> {
    for (const int entry : entries) {
      SK_ASSIGN_OR_RETURN(named.emplace_back(), summation.Add(entry));
    }
    return summation.ReadShare(operation.workers(), operation.rank(), operation.size());
  };
  SK_ASSIGN_OR_RETURN(const std::vector<PartialStats> own, operation.WorkWithResult(read));
  SK_RETURN_IF_ERROR(ConfirmReads(operation, checkpoint, true));
  SK_ASSIGN_OR_RETURN(const std::vector<PartialStats> all, CollectItems(operation, own));
  std::vector<Stats> totals(summation.size());
  for (const auto& [tensor, stats] : all) totals.at(tensor).Add(stats);

  std::vector<std::vector<TensorStats>> result(named.size());
  for (size_t i = 0; i < named.size(); ++i) {
    for (auto& [key, tensor] : named[i]) result[i].push_back({std::move(key), totals[tensor]});
  }
  return result;
}

}  // namespace shardkeep

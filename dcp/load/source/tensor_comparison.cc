#include "shardkeep/dcp/load/source/tensor_comparison.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/reader.h"

namespace shardkeep {
namespace {

// Tensors are compared a buffer at a time. The elements of each Comparison's `first` go into one
// half of the buffer, and those of its `second` into the other.
constexpr int64_t kSideSize = kBufferSize / 2;

// A range of the elements of one comparison, and the bytes that they take in each half of a buffer.
struct Slab {
  size_t comparison = 0;
  Range elements;
  Range bytes;
};

// Cuts the comparisons into batches, each of which fills at most one buffer.
std::vector<std::vector<Slab>> Batches(std::span<const Comparison> comparisons) {
  std::vector<std::vector<Slab>> batches;
  int64_t used = kSideSize;
  for (size_t c = 0; c < comparisons.size(); ++c) {
    const int64_t size = std::max(SizeOf(comparisons[c].first.leaf->dtype),
                                  SizeOf(comparisons[c].second.leaf->dtype));
    const int64_t total = comparisons[c].box.Volume();
    for (int64_t start = 0; start < total;) {
      if (used + size > kSideSize) {
        batches.emplace_back();
        used = 0;
      }
      const int64_t count = std::min(total - start, (kSideSize - used) / size);
      batches.back().push_back({c, {start, start + count}, {used, used + count * size}});
      start += count;
      used += count * size;
    }
  }
  return batches;
}

// Adds the requests that fill one half of `buffer` for `batch`. `side` is Comparison::first or
// Comparison::second.
absl::Status RequestSide(std::span<const Comparison> comparisons, const std::vector<Slab>& batch,
                         LeafRef Comparison::* side, const Buffer& buffer,
                         std::vector<ReadRequest>& requests) {
  std::byte* out = buffer.data() + (side == &Comparison::first ? 0 : kSideSize);
  for (const Slab& slab : batch) {
    const Comparison& comparison = comparisons[slab.comparison];
    const LeafRef& stored = comparison.*side;
    SK_RETURN_IF_ERROR(stored.RequestElements(comparison.box, slab.elements, stored.leaf->dtype,
                                              out + slab.bytes.start, requests));
  }
  return absl::OkStatus();
}

// Compares the halves of `buffer`, which hold the `first` and the `second` tensors of `batch`, and
// lowers the positions in `differences` where it finds earlier ones.
void Compare(std::span<const Comparison> comparisons, const std::vector<Slab>& batch,
             const Buffer& buffer, std::mutex& mutex, std::vector<int64_t>& differences) {
  for (const auto& [comparison, elements, bytes] : batch) {
    const std::byte* first = buffer.data() + bytes.start;
    if (comparisons[comparison].first.leaf->dtype != comparisons[comparison].second.leaf->dtype ||
        std::memcmp(first, first + kSideSize, bytes.size()) == 0) {
      continue;
    }
    const int64_t byte =
        std::mismatch(first, first + bytes.size(), first + kSideSize).first - first;
    const int64_t element = elements.start + byte / (bytes.size() / elements.size());
    const std::scoped_lock lock(mutex);
    differences[comparison] = std::min(differences[comparison], element);
  }
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Workers& workers, int share, int shares,
                                                      const PairViewer& viewer) {
  const std::vector<std::vector<Slab>> batches = Batches(comparisons);
  const Range mine = Chunk(std::ssize(batches), shares, share);
  for (int64_t b = mine.start; b < mine.stop; ++b) workers.Expect(batches[b].back().bytes.stop);

  std::vector<int64_t> differences(comparisons.size(), kNoDifference);
  std::mutex mutex;
  SK_RETURN_IF_ERROR(workers.ForEach(mine.size(), 2, [&](int64_t task) {
    const std::vector<Slab>& batch = batches[mine.start + task];
    const Buffer buffer;
    for (const auto side : {&Comparison::first, &Comparison::second}) {
      std::vector<ReadRequest> requests;
      SK_RETURN_IF_ERROR(RequestSide(comparisons, batch, side, buffer, requests));
      SK_RETURN_IF_ERROR(ReadHere(*(comparisons[0].*side).checkpoint, requests));
    }
    Compare(comparisons, batch, buffer, mutex, differences);
    for (const auto& [comparison, elements, bytes] :
         viewer ? std::span(batch) : std::span<const Slab>()) {
      const std::byte* first = buffer.data() + bytes.start;
      viewer(comparison, first, first + kSideSize, elements.size());
    }
    workers.Advance(batch.back().bytes.stop);
    return absl::OkStatus();
  }));
  return differences;
}

absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Operation& operation, Fetch fetch) {
  std::vector<std::vector<Slab>> batches = Batches(comparisons);
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> most, operation.Greatest({std::ssize(batches)}));
  batches.resize(most.at(0));

  std::vector<int64_t> differences(comparisons.size(), kNoDifference);
  std::mutex mutex;
  for (const std::vector<Slab>& batch : batches) {
    const auto buffer = std::make_shared<Buffer>();
    std::vector<ReadRequest> requests;
    for (const auto side : {&Comparison::first, &Comparison::second}) {
      SK_RETURN_IF_ERROR(RequestSide(comparisons, batch, side, *buffer, requests));
    }
    const absl::Status fetched = fetch(requests);
    operation.RetainIfAbandoned(buffer);
    SK_RETURN_IF_ERROR(fetched);
    Compare(comparisons, batch, *buffer, mutex, differences);
  }
  return differences;
}

}  // namespace shardkeep

#include "shardkeep/storage/foreign/torch/copy_comparison.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

// Copies that differ mostly do so from their start, so the first read is small.
constexpr int64_t kFirstCompared = 4 << 10;
constexpr int64_t kMostCompared = 4 << 20;
// An expanded view can claim any size. A view that is this much larger than the bytes it spans is
// not read, and counts as different.
constexpr int64_t kLargestExpansion = 256 << 20;

absl::StatusOr<StoredElements> ElementsOfShard(ForeignReader& checkpoint,
                                               const ForeignReader::Shard& shard) {
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint.Handle(shard.file));
  return shard.find(*handle, checkpoint);
}

ViewFingerprint PrintOfStored(const StoredElements& stored) {
  if (stored.storage.compression != Compression::kStored) return {};
  return {stored.storage.crc, stored.storage.bytes.size(), stored};
}

absl::StatusOr<bool> CompareShards(ForeignReader& checkpoint, const ForeignReader::Shard& first,
                                   const ForeignReader::Shard& second) {
  SK_ASSIGN_OR_RETURN(const StoredElements a, ElementsOfShard(checkpoint, first));
  SK_ASSIGN_OR_RETURN(const StoredElements b, ElementsOfShard(checkpoint, second));
  if (a.dtype != b.dtype || a.shape != b.shape) return false;
  if (const std::optional<bool> told = PrintOfStored(a).Matches(PrintOfStored(b))) return *told;
  const int64_t size = SizeOf(a.dtype);
  const int64_t count = Volume(a.shape);
  if (count * size - std::max(a.Span(), b.Span()) > kLargestExpansion) return false;

  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> a_source, checkpoint.SourceOf(first.file, a));
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> b_source,
                      checkpoint.SourceOf(second.file, b));
  std::vector<std::byte> a_bytes;
  std::vector<std::byte> b_bytes;
  for (int64_t done = 0; done < count;) {
    const int64_t step = (done == 0 ? kFirstCompared : kMostCompared) / size;
    const Range part{done, std::min(count, done + step)};
    a_bytes.resize(part.size() * size);
    b_bytes.resize(part.size() * size);
    SK_RETURN_IF_ERROR(Gather(a, *a_source, part, a_bytes));
    SK_RETURN_IF_ERROR(Gather(b, *b_source, part, b_bytes));
    if (std::memcmp(a_bytes.data(), b_bytes.data(), a_bytes.size()) != 0) return false;
    done = part.stop;
  }
  return true;
}

}  // namespace

ViewFingerprint::ViewFingerprint(uint32_t storage_crc, int64_t storage_size,
                                 const StoredElements& elements)
    : crc(storage_crc),
      view(absl::StrCat(storage_size, " ", elements.Identity())),
      fills_storage(IsPacked(elements.shape, elements.strides) && elements.Span() == storage_size) {
}

std::optional<bool> ViewFingerprint::Matches(const ViewFingerprint& other) const {
  if (crc == 0 || other.crc == 0 || view != other.view) return std::nullopt;
  // Different CRCs prove nothing if the storages may differ outside the views.
  if (crc != other.crc && !fills_storage) return std::nullopt;
  return crc == other.crc;
}

absl::StatusOr<bool> HaveSameElements(ForeignReader& checkpoint, const ForeignReader::Shard& first,
                                      const ForeignReader::Shard& second) {
  absl::StatusOr<bool> same = CompareShards(checkpoint, first, second);
  if (absl::IsDataLoss(same.status()) || absl::IsUnimplemented(same.status())) return false;
  return same;
}

}  // namespace shardkeep

#include "shardkeep/storage/foreign/stored_elements.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/mesh.h"

namespace shardkeep {
namespace {

// A box is read in one call if the bytes that it spans are at most kTrivialRead, or if they are at
// most kLargestRead and at least one in kSparsest of them belongs to the box. Any other box is
// halved.
constexpr int64_t kTrivialRead = 4 << 10;
constexpr int64_t kLargestRead = 1 << 20;
constexpr int64_t kSparsest = 8;

// Copies boxes of a strided view from a file to their row-major places in a buffer.
class Gatherer {
 public:
  Gatherer(const StoredElements& stored, ReadFile& source, int64_t origin, int64_t first,
           std::byte* out)
      : stored_(stored), source_(source), origin_(origin), first_(first), out_(out) {}

  absl::Status Read(Box box) {
    int64_t reach = 1;
    size_t widest = 0;
    const auto width = [&](size_t d) { return (box.shape[d] - 1) * stored_.strides[d]; };
    for (size_t d = 0; d < box.shape.size(); ++d) {
      reach += width(d);
      if (width(d) > width(widest)) widest = d;
    }
    const int64_t bytes = reach * size_;
    if (bytes <= kTrivialRead || (bytes <= kLargestRead && reach <= kSparsest * box.Volume())) {
      return Copy(box, bytes);
    }
    Box rest = box;
    box.shape[widest] /= 2;
    rest.offset[widest] += box.shape[widest];
    rest.shape[widest] -= box.shape[widest];
    SK_RETURN_IF_ERROR(Read(std::move(box)));
    return Read(std::move(rest));
  }

 private:
  absl::Status Copy(const Box& box, int64_t bytes) {
    const Dims zero(box.shape.size(), 0);
    window_.resize(bytes);
    const int64_t start = stored_.start + Displacement(zero, box.offset, stored_.strides) * size_;
    SK_RETURN_IF_ERROR(source_.ReadAt(origin_ + start, window_, Caching::kUse));
    std::byte* const corner = out_ + (Displacement(zero, box.offset, row_major_) - first_) * size_;

    Dims rows = box.shape;
    const int64_t length = rows.empty() ? 1 : std::exchange(rows.back(), 1);
    const int64_t step = rows.empty() ? 1 : stored_.strides.back();
    Dims at = zero;
    do {
      const std::byte* from = window_.data() + Displacement(zero, at, stored_.strides) * size_;
      std::byte* to = corner + Displacement(zero, at, row_major_) * size_;
      const int64_t together = step == 1 ? length : 1;
      for (int64_t i = 0; i < length; i += together) {
        std::memcpy(to + i * size_, from + i * step * size_, together * size_);
      }
    } while (NextCoordinate(rows, at));
    return absl::OkStatus();
  }

  const StoredElements& stored_;
  ReadFile& source_;
  // The offset of the storage in `source_`.
  int64_t origin_;
  // The row-major position of the element that `out_` begins with.
  int64_t first_;
  std::byte* out_;
  int64_t size_ = SizeOf(stored_.dtype);
  Dims row_major_ = RowMajorStrides(stored_.shape);
  std::vector<std::byte> window_;
};

// Applies the view's byte order, conjugation and negation to the elements in `out`.
void Resolve(const StoredElements& stored, std::span<std::byte> out) {
  if (!stored.big_endian && !stored.conjugated && !stored.negated) return;
  const bool complex = IsComplex(stored.dtype);
  const size_t size = SizeOf(stored.dtype) / (complex ? 2 : 1);
  for (size_t i = 0; i < out.size() / size; ++i) {
    const std::span<std::byte> number = out.subspan(i * size, size);
    if (stored.big_endian) std::ranges::reverse(number);
    if (stored.negated != (stored.conjugated && complex && i % 2 == 1))
      number.back() ^= std::byte{0x80};
  }
}

}  // namespace

bool StoredElements::IsPlain() const {
  return IsPacked(shape, strides) && storage.compression == Compression::kStored && !big_endian &&
         !conjugated && !negated;
}

int64_t StoredElements::Span() const {
  int64_t reach = 1;
  for (size_t d = 0; d < shape.size(); ++d) reach += (shape[d] - 1) * strides[d];
  return Volume(shape) == 0 ? 0 : reach * SizeOf(dtype);
}

std::string StoredElements::Identity() const {
  return absl::StrCat(start, " ", ToString(dtype), ToString(shape), ToString(strides), conjugated,
                      negated);
}

absl::Status Gather(const StoredElements& stored, ReadFile& source, Range elements,
                    std::span<std::byte> out) {
  const int64_t origin =
      stored.storage.compression == Compression::kStored ? stored.storage.bytes.start : 0;
  Gatherer gatherer(stored, source, origin, elements.start, out.data());
  for (Box& box : FlatRangeBoxes(Box::Whole(stored.shape), elements)) {
    SK_RETURN_IF_ERROR(gatherer.Read(std::move(box)));
  }
  Resolve(stored, out);
  return absl::OkStatus();
}

}  // namespace shardkeep

// Encoding plain values as the bytes that shard files hold (proto/value.proto), and decoding them.
// CapturedState encodes, LeafRef decodes, and the Python binding does both for notes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

// A Bytes value of this size or more is not copied when it is encoded, but read where it is.
inline constexpr size_t kLargeBytes = size_t{256} << 10;

// The encoding of a plain value. Large Bytes stay in the State that they come from, and the
// EncodedValue only refers to them.
class EncodedValue {
 public:
  EncodedValue() = default;
  explicit EncodedValue(std::string own) : own_(std::move(own)) {}

  int64_t size() const { return std::ssize(own_) + outside_size_; }
  // Returns whether any of the bytes are memory that the caller of a save may change after the call
  // (see Bytes::lent).
  bool has_lent() const { return has_lent_; }

  // Copies `range` of the encoding to `out`.
  void CopyTo(Range range, std::byte* out) const;
  // Returns the whole encoding as one string, which the first call may have to assemble. For one
  // thread at a time.
  const std::string& Joined() const;
  // Returns a hash that is equal for equal values.
  uint64_t Fingerprint() const;

  // Appends a length-delimited protobuf field with the field number `number`. `bytes` is not
  // copied, and must outlive this EncodedValue.
  void AddField(int number, const Bytes& bytes);
  void AddField(int number, const EncodedValue& message);

 private:
  // A stretch of the encoding that stays in the State's memory.
  struct Outside {
    // The stretch's offset in the whole encoding, and how many bytes of `own_` come before it.
    int64_t start = 0;
    int64_t own_before = 0;
    std::string_view bytes;
  };

  void AddVarint(uint64_t number);
  void AddFieldHeader(int number, int64_t length);

  // All of the encoding but the stretches in `outside_`.
  std::string own_;
  std::vector<Outside> outside_;
  int64_t outside_size_ = 0;
  bool has_lent_ = false;
  mutable std::string joined_;
};

// Returns the encoding of `value`, or an error if DecodeValue could not read it back, as for a
// value of over 1 GiB. `value` must be plain, and must outlive the result.
absl::StatusOr<EncodedValue> EncodeValue(const State& value);

// Calls `visit` with each part of a plain value that is pickled or opaque, until one call fails.
absl::Status ForEachPickle(const State& value, absl::FunctionRef<absl::Status(const Typed&)> visit);

// Returns the plain value that `bytes` encode, or DataLoss if they encode none.
absl::StatusOr<State> DecodeValue(std::string_view bytes);

}  // namespace shardkeep

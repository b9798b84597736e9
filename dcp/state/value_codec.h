// Plain values as the bytes that shard files hold.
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

// Bytes of this size or more are read where they are.
inline constexpr size_t kLargeBytes = size_t{256} << 10;

// A run of bytes, of which the large stretches stay in the State that they come from.
class EncodedValue {
 public:
  EncodedValue() = default;
  explicit EncodedValue(std::string own) : own_(std::move(own)) {}

  int64_t size() const { return std::ssize(own_) + outside_size_; }
  // Whether some of it is memory that the caller of a save may change after the call.
  bool has_lent() const { return has_lent_; }

  void CopyTo(Range range, std::byte* out) const;
  // All of it in one string, which the first call may have to make. For one thread at a time.
  const std::string& Joined() const;
  // Equal for equal values.
  uint64_t Fingerprint() const;

  // Each adds a length-delimited field of a protobuf message. `bytes` must outlive this.
  void AddField(int number, const Bytes& bytes);
  void AddField(int number, const EncodedValue& message);

 private:
  struct Outside {
    // Where it starts in the whole, and how much of `own_` comes before it.
    int64_t start = 0;
    int64_t own_before = 0;
    std::string_view bytes;
  };

  void AddVarint(uint64_t number);
  void AddFieldHeader(int number, int64_t length);

  std::string own_;
  std::vector<Outside> outside_;
  int64_t outside_size_ = 0;
  bool has_lent_ = false;
  mutable std::string joined_;
};

// Refuses what DecodeValue could not read back. `value` must be plain, and outlive the result.
absl::StatusOr<EncodedValue> EncodeValue(const State& value);

// Calls `visit` with each part of a plain value that is pickled or opaque, until one call fails.
absl::Status ForEachPickle(const State& value, absl::FunctionRef<absl::Status(const Typed&)> visit);

// Anything but a value is DataLoss.
absl::StatusOr<State> DecodeValue(std::string_view bytes);

}  // namespace shardkeep

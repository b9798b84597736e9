// Turns what a rank contributes to a round into bytes, and back. Operation calls these functions.
//
// A payload with several fields is a message of proto/calls.proto. A number, or a list of numbers
// or of strings, travels in a message of proto/control.proto. A std::string travels as it is: it is
// one text, or a message that its owner has serialized already, such as a catalog.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/description.h"

namespace shardkeep {

// Amounts by key.
using Tally = std::map<int64_t, int64_t>;

inline std::string EncodePayload(std::string bytes) { return bytes; }
std::string EncodePayload(const std::vector<std::string>& items);
std::string EncodePayload(const std::vector<int64_t>& items);
std::string EncodePayload(const Tally& tally);
inline std::string EncodePayload(int64_t number) { return EncodePayload(std::vector{number}); }
template <typename Message>
std::string EncodePayload(const Message& message) {
  return message.SerializeAsString();
}

// Parses `bytes` into `out`. Each overload may move from `bytes`, and returns DataLoss if they
// cannot be parsed as that type.
absl::Status DecodePayload(std::string& bytes, std::string& out);
absl::Status DecodePayload(std::string& bytes, std::vector<std::string>& out);
absl::Status DecodePayload(std::string& bytes, std::vector<int64_t>& out);
absl::Status DecodePayload(std::string& bytes, Tally& out);
absl::Status DecodePayload(std::string& bytes, int64_t& out);
template <typename Message>
absl::Status DecodePayload(std::string& bytes, Message& out) {
  if (out.ParseFromString(bytes)) return absl::OkStatus();
  return absl::DataLossError("a message between ranks cannot be parsed");
}

// A bundle is the payloads of a range of ranks, as a serialized proto::Bundle. BundleOf makes that
// of one rank, and JoinBundles that of adjacent ranges, which it empties.
std::string BundleOf(std::string payload);
absl::StatusOr<std::string> JoinBundles(std::vector<std::string>& bundles);
absl::StatusOr<Grouped<std::string>> OpenBundle(std::string& bundle);

}  // namespace shardkeep

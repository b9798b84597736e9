#include "shardkeep/dcp/comm/payload.h"

#include "shardkeep/base/status.h"
#include "shardkeep/proto/control.pb.h"

namespace shardkeep {
namespace {

template <typename List, typename Item>
std::string EncodeList(const std::vector<Item>& items) {
  List list;
  list.mutable_items()->Add(items.begin(), items.end());
  return list.SerializeAsString();
}

template <typename List, typename Item>
absl::Status DecodeList(std::string& bytes, std::vector<Item>& out) {
  List list;
  SK_RETURN_IF_ERROR(DecodePayload(bytes, list));
  out.assign(list.items().begin(), list.items().end());
  return absl::OkStatus();
}

}  // namespace

std::string EncodePayload(const std::vector<std::string>& items) {
  return EncodeList<proto::Strings>(items);
}

std::string EncodePayload(const std::vector<int64_t>& items) {
  return EncodeList<proto::Numbers>(items);
}

absl::Status DecodePayload(std::string& bytes, std::string& out) {
  out = std::move(bytes);
  return absl::OkStatus();
}

absl::Status DecodePayload(std::string& bytes, std::vector<std::string>& out) {
  return DecodeList<proto::Strings>(bytes, out);
}

absl::Status DecodePayload(std::string& bytes, std::vector<int64_t>& out) {
  return DecodeList<proto::Numbers>(bytes, out);
}

absl::Status DecodePayload(std::string& bytes, int64_t& out) {
  std::vector<int64_t> numbers;
  SK_RETURN_IF_ERROR(DecodePayload(bytes, numbers));
  out = numbers.at(0);
  return absl::OkStatus();
}

}  // namespace shardkeep

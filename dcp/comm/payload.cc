#include "shardkeep/dcp/comm/payload.h"

#include "absl/container/flat_hash_map.h"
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

std::string EncodePayload(const Tally& tally) {
  proto::Tally columns;
  for (const auto& [key, amount] : tally) {
    columns.add_keys(key);
    columns.add_amounts(amount);
  }
  return columns.SerializeAsString();
}

absl::Status DecodePayload(std::string& bytes, Tally& out) {
  proto::Tally columns;
  SK_RETURN_IF_ERROR(DecodePayload(bytes, columns));
  for (int i = 0; i < columns.keys_size(); ++i) {
    out.emplace_hint(out.end(), columns.keys(i), columns.amounts(i));
  }
  return absl::OkStatus();
}

std::string BundleOf(std::string payload) {
  proto::Bundle bundle;
  bundle.add_distinct(std::move(payload));
  bundle.add_group_of(0);
  return bundle.SerializeAsString();
}

absl::StatusOr<Grouped<std::string>> OpenBundle(std::string& bundle) {
  proto::Bundle parsed;
  SK_RETURN_IF_ERROR(DecodePayload(bundle, parsed));
  std::string().swap(bundle);
  return Grouped<std::string>{{std::make_move_iterator(parsed.mutable_distinct()->begin()),
                               std::make_move_iterator(parsed.mutable_distinct()->end())},
                              {parsed.group_of().begin(), parsed.group_of().end()}};
}

absl::StatusOr<std::string> JoinBundles(std::vector<std::string>& bundles) {
  proto::Bundle joined;
  absl::flat_hash_map<std::string_view, int> numbers;
  for (std::string& bundle : bundles) {
    SK_ASSIGN_OR_RETURN(Grouped<std::string> part, OpenBundle(bundle));
    std::vector<int> renumbered;
    for (std::string& payload : part.distinct) {
      const auto known = numbers.find(payload);
      renumbered.push_back(known != numbers.end() ? known->second : joined.distinct_size());
      if (known != numbers.end()) continue;
      joined.add_distinct(std::move(payload));
      numbers[joined.distinct(renumbered.back())] = renumbered.back();
    }
    for (const int group : part.group_of) joined.add_group_of(renumbered.at(group));
  }
  return joined.SerializeAsString();
}

}  // namespace shardkeep

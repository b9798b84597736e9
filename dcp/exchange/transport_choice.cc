#include "shardkeep/dcp/exchange/transport_choice.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

// What each rank says: whether it allows NCCL, its GPU or nothing, and what transport it has.
enum Field : uint8_t { kAllowed, kGpu, kHas };
constexpr char kNone[] = "none";
constexpr char kOwn[] = "own";
constexpr char kBorrowed[] = "borrowed";

// Rank 0's answer is one of these, or kNew and an invitation.
constexpr char kHost[] = "host";
constexpr char kExisting[] = "existing";
constexpr std::string_view kNew = "new";

absl::StatusOr<std::string> Decide(const Payloads& payloads, Device* device) {
  std::set<std::string> gpus;
  std::map<std::string, std::vector<int>> ranks_with;
  for (int rank = 0; rank < std::ssize(payloads); ++rank) {
    SK_ASSIGN_OR_RETURN(const Payloads fields, UnpackStrings(payloads[rank]));
    if (fields.at(kAllowed).empty()) return kHost;
    if (!fields.at(kGpu).empty()) gpus.insert(fields[kGpu]);
    ranks_with[fields.at(kHas)].push_back(rank);
  }
  if (gpus.empty()) return kHost;
  if (ranks_with.size() == 1 && !ranks_with.contains(kNone)) return kExisting;
  if (ranks_with.contains(kBorrowed)) {
    return absl::InvalidArgumentError(
        absl::StrCat("only ", RankList(ranks_with[kBorrowed]), " called BorrowNccl"));
  }
  if (gpus.size() < payloads.size()) return kHost;
  SK_ASSIGN_OR_RETURN(const std::string invitation, device->Invite());
  return std::string(kNew) + invitation;
}

}  // namespace

absl::StatusOr<Transport*> ChooseTransport(Operation& operation, Device* device) {
  if (operation.size() == 1) return &operation.host_transport();
  Session& session = operation.session();
  std::unique_ptr<Transport>& between_gpus = session.device_transport;
  const Payloads fields = {operation.options().use_nccl ? "yes" : "",
                           device == nullptr ? "" : device->identity(),
                           between_gpus == nullptr      ? kNone
                           : session.borrowed_transport ? kBorrowed
                                                        : kOwn};
  SK_ASSIGN_OR_RETURN(const std::string answer,
                      operation.Round(PackStrings(fields),
                                      [&](const Payloads& all) { return Decide(all, device); }));
  if (answer == kHost) return &operation.host_transport();
  if (answer != kExisting) {
    between_gpus = nullptr;
    session.borrowed_transport = false;
    between_gpus = device->Connect(answer.substr(kNew.size()), operation.rank(), operation.size());
  }
  return between_gpus.get();
}

}  // namespace shardkeep

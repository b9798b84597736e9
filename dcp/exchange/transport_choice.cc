#include "shardkeep/dcp/exchange/transport_choice.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

using proto::TransportChoice;
using proto::TransportOffer;

// Chooses the transport on rank 0, from every rank's offer. `device` is rank 0's GPU, or null.
absl::StatusOr<TransportChoice> Decide(const std::vector<TransportOffer>& offers, Device* device) {
  TransportChoice choice;
  std::set<std::string> gpus;
  std::map<TransportOffer::Held, std::vector<int>> ranks_with;
  for (int rank = 0; const TransportOffer& offer : offers) {
    if (!offer.allows_nccl()) return choice;
    if (!offer.gpu().empty()) gpus.insert(offer.gpu());
    ranks_with[offer.held()].push_back(rank++);
  }
  if (gpus.empty()) return choice;
  if (ranks_with.size() > 1 || ranks_with.contains(TransportOffer::NONE)) {
    if (ranks_with.contains(TransportOffer::BORROWED)) {
      return absl::InvalidArgumentError(absl::StrCat(
          "only ", RankList(ranks_with[TransportOffer::BORROWED]), " called BorrowNccl"));
    }
    if (gpus.size() < offers.size()) return choice;
    const absl::StatusOr<std::string> invitation = device->Invite();
    if (!invitation.ok()) return Tagged(invitation.status(), kNoTransportTag);
    choice.set_invitation(*invitation);
  }
  choice.set_between_gpus(true);
  return choice;
}

}  // namespace

absl::StatusOr<Transport*> ChooseTransport(Operation& operation, Device* device) {
  if (operation.size() == 1) return &operation.host_transport();
  Session& session = operation.session();
  std::unique_ptr<Transport>& between_gpus = session.device_transport;
  TransportOffer offer;
  offer.set_allows_nccl(operation.options().use_nccl);
  if (device != nullptr) offer.set_gpu(device->identity());
  if (between_gpus != nullptr)
    offer.set_held(session.borrowed_transport ? TransportOffer::BORROWED : TransportOffer::OWN);
  const auto decide = [&](const auto& offers) { return Decide(offers, device); };
  SK_ASSIGN_OR_RETURN(const auto choice, operation.Round<TransportChoice>(offer, decide));
  if (!choice.between_gpus()) return &operation.host_transport();
  if (choice.has_invitation()) {
    between_gpus = nullptr;
    session.borrowed_transport = false;
    between_gpus = device->Connect(choice.invitation(), operation.rank(), operation.size());
  }
  return between_gpus.get();
}

}  // namespace shardkeep

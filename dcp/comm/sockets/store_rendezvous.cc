// Rank 0 posts its invitation with a pulse, a count that rises every second. For a rank that cannot
// connect, a rising pulse means that rank 0 is alive but out of reach. A pulse that stands still
// means that an earlier job left the invitation, so the rank waits for another.
#include "shardkeep/dcp/comm/sockets/store_rendezvous.h"

#include "shardkeep/base/checksum.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/handshake.h"
#include "shardkeep/dcp/comm/sockets/sockets.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kInvitationKey[] = "shardkeep/invitation";
// A rank on another host sets this key to the invitation that it has seen. Rank 0 then listens on
// the network too.
constexpr char kOtherHostKey[] = "shardkeep/other_host";
constexpr std::chrono::seconds kPulse(1);
// After how many pulses a rank gives up: if its connections have all failed, and if some are still
// unanswered.
constexpr int kPulsesIfRefused = 3;
constexpr int kPulsesIfIgnored = 60;

// Rank 0's Linker, which posts the invitation and admits the other ranks.
class Inviter {
 public:
  Inviter(int size, std::unique_ptr<RendezvousStore> store)
      : server_(size), store_(std::move(store)) {}

  absl::StatusOr<std::vector<Link>> Advance() {
    SK_RETURN_IF_ERROR(server_.Listen(store_->Find(kOtherHostKey) == posted_));
    if (std::string invitation = server_.Invitation();
        invitation != posted_ || Clock::now() - posted_at_ >= kPulse) {
      posted_ = std::move(invitation);
      posted_at_ = Clock::now();
      store_->Set(kInvitationKey, EncodePayload(std::vector{posted_, std::to_string(++pulses_)}));
    }
    return server_.Admit();
  }

 private:
  HandshakeServer server_;
  std::unique_ptr<RendezvousStore> store_;
  std::string posted_;
  Clock::time_point posted_at_;
  int64_t pulses_ = 0;
};

// The Linker of a rank other than 0, which reads the invitation and connects to rank 0.
class Invitee {
 public:
  Invitee(int rank, std::unique_ptr<RendezvousStore> store)
      : rank_(rank), store_(std::move(store)) {}

  absl::StatusOr<std::vector<Link>> Advance() {
    std::optional<std::string> posted = store_->Find(kInvitationKey);
    if (!posted) return std::vector<Link>();
    std::vector<std::string> notice;
    SK_RETURN_IF_ERROR(DecodePayload(*posted, notice));
    const bool is_new = std::exchange(invitation_, notice.at(0)) != notice[0];
    const bool pulsed = std::exchange(pulse_, notice.at(1)) != notice[1];
    if (is_new) {
      SK_ASSIGN_OR_RETURN(client_, HandshakeClient::Invited(invitation_, rank_));
    }
    pulses_ = is_new ? 0 : pulses_ + (pulsed ? 1 : 0);
    if ((is_new || pulsed) && client_.on_other_host()) store_->Set(kOtherHostKey, invitation_);
    std::vector<Link> links = client_.Knock();
    if (links.empty() && pulses_ >= (client_.exhausted() ? kPulsesIfRefused : kPulsesIfIgnored)) {
      return HandshakeClient::Unreachable();
    }
    return links;
  }

 private:
  int rank_;
  std::unique_ptr<RendezvousStore> store_;
  std::string invitation_;
  std::string pulse_;
  // How many pulses this rank has seen since the invitation last changed.
  int pulses_ = 0;
  HandshakeClient client_;
};

template <typename Side>
Linker LinkerOf(std::shared_ptr<Side> side) {
  return [side = std::move(side)] {
    return GuardedOr<std::vector<Link>>([&] { return side->Advance(); });
  };
}

}  // namespace

std::string JobName(RendezvousStore& store) {
  return IdText(Checksum(store.Find(kInvitationKey).value_or("")));
}

absl::StatusOr<std::shared_ptr<Communicator>> RendezvousCommunicator(
    int rank, int size, std::unique_ptr<RendezvousStore> store,
    std::unique_ptr<Transport> transport) {
  if (size == 1) return Communicator::Single();
  Linker linker = rank == 0 ? LinkerOf(std::make_shared<Inviter>(size, std::move(store)))
                            : LinkerOf(std::make_shared<Invitee>(rank, std::move(store)));
  return SocketCommunicator(rank, size, std::move(linker), std::move(transport));
}

}  // namespace shardkeep

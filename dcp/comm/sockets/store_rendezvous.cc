// A rank with children posts its invitation with a pulse, a count that rises every second. For a
// child that cannot connect, a rising pulse means that its parent is alive but out of reach. A
// pulse that stands still means that an earlier job left the invitation, so the child waits for
// another.
#include "shardkeep/dcp/comm/sockets/store_rendezvous.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/sockets/handshake.h"
#include "shardkeep/dcp/comm/sockets/sockets.h"

namespace shardkeep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr char kInvitationKey[] = "shardkeep/invitation";
// A child on another host sets this key to the invitation that it has seen. Its parent then listens
// on the network too.
constexpr char kOtherHostKey[] = "shardkeep/other_host";
constexpr std::chrono::seconds kPulse(1);
// After how many pulses a rank gives up: if its connections have all failed, and if some are still
// unanswered.
constexpr int kPulsesIfRefused = 3;
constexpr int kPulsesIfIgnored = 60;

// Returns the name of `key` for the links between `parent` and its children.
std::string KeyOf(const char* key, int parent) {
  return parent == 0 ? key : absl::StrCat(key, "/", parent);
}

// Posts a rank's invitation, and admits its children.
class Inviter {
 public:
  Inviter(int rank, const std::vector<int>& children) : rank_(rank), server_(children) {}

  bool done() const { return server_.done(); }

  absl::StatusOr<std::vector<Link>> Advance(RendezvousStore& store) {
    SK_RETURN_IF_ERROR(server_.Listen(store.Find(KeyOf(kOtherHostKey, rank_)) == posted_));
    if (std::string invitation = server_.Invitation();
        invitation != posted_ || Clock::now() - posted_at_ >= kPulse) {
      posted_ = std::move(invitation);
      posted_at_ = Clock::now();
      store.Set(KeyOf(kInvitationKey, rank_),
                EncodePayload(std::vector{posted_, std::to_string(++pulses_)}));
    }
    return server_.Admit();
  }

 private:
  int rank_;
  HandshakeServer server_;
  std::string posted_;
  Clock::time_point posted_at_;
  int64_t pulses_ = 0;
};

// Reads the invitation of a rank's parent, and connects to that parent.
class Invitee {
 public:
  Invitee(int rank, int parent) : rank_(rank), parent_(parent), done_(parent < 0) {}

  bool done() const { return done_; }

  absl::StatusOr<std::vector<Link>> Advance(RendezvousStore& store) {
    std::optional<std::string> posted = store.Find(KeyOf(kInvitationKey, parent_));
    if (!posted) return std::vector<Link>();
    std::vector<std::string> notice;
    SK_RETURN_IF_ERROR(DecodePayload(*posted, notice));
    const bool is_new = std::exchange(invitation_, notice.at(0)) != notice[0];
    const bool pulsed = std::exchange(pulse_, notice.at(1)) != notice[1];
    if (is_new) {
      SK_ASSIGN_OR_RETURN(client_, HandshakeClient::Invited(invitation_, rank_, parent_));
    }
    pulses_ = is_new ? 0 : pulses_ + (pulsed ? 1 : 0);
    if ((is_new || pulsed) && client_.on_other_host()) {
      store.Set(KeyOf(kOtherHostKey, parent_), invitation_);
    }
    std::vector<Link> links = client_.Knock();
    done_ = !links.empty();
    if (!done_ && pulses_ >= (client_.exhausted() ? kPulsesIfRefused : kPulsesIfIgnored)) {
      return client_.Unreachable();
    }
    return links;
  }

 private:
  int rank_;
  int parent_;
  bool done_;
  std::string invitation_;
  std::string pulse_;
  // How many pulses this rank has seen since the invitation last changed.
  int pulses_ = 0;
  HandshakeClient client_;
};

// A rank's Linker.
struct BothSides {
  absl::StatusOr<std::vector<Link>> Advance() {
    // The children come first, so that they can be told if the parent is out of reach.
    if (!inviter.done()) {
      SK_ASSIGN_OR_RETURN(std::vector<Link> children, inviter.Advance(*store));
      if (!children.empty()) return children;
    }
    if (invitee.done()) return std::vector<Link>();
    return invitee.Advance(*store);
  }

  std::unique_ptr<RendezvousStore> store;
  Inviter inviter;
  Invitee invitee;
};

}  // namespace

std::string JobName(RendezvousStore& store) {
  return IdText(Checksum(store.Find(kInvitationKey).value_or("")));
}

absl::StatusOr<std::shared_ptr<Communicator>> RendezvousCommunicator(
    int rank, int size, std::unique_ptr<RendezvousStore> store,
    std::unique_ptr<Transport> transport, std::unique_ptr<Transport> background) {
  if (size == 1) return Communicator::Single();
  const RankTree tree(rank, size);
  const auto sides = std::make_shared<BothSides>(
      BothSides{std::move(store), {rank, tree.children()}, {rank, tree.parent()}});
  Linker linker = [sides] {
    return GuardedOr<std::vector<Link>>([&] { return sides->Advance(); });
  };
  return SocketCommunicator(rank, size, std::move(linker), std::move(transport),
                            std::move(background));
}

}  // namespace shardkeep

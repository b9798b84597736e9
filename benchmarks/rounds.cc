#include "rounds.h"

#include <future>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/dtensor.h"
#include "shardkeep/proto/control.pb.h"
#include "simulated_job.h"

namespace shardkeep::bench {
namespace {

class Counting final : public Communicator {
 public:
  explicit Counting(std::shared_ptr<Communicator> inner)
      : Communicator(inner->rank(), inner->size()), inner_(std::move(inner)) {}

  absl::Status Send(int to, std::shared_ptr<const std::string> bytes) override {
    Count(*bytes);
    return inner_->Send(to, std::move(bytes));
  }
  absl::StatusOr<std::optional<Message>> Poll() override {
    SK_ASSIGN_OR_RETURN(std::optional<Message> message, inner_->Poll());
    if (message) Count(message->bytes);
    return message;
  }
  bool AllSent() const override { return inner_->AllSent(); }
  void Wait(std::chrono::microseconds longest) override { inner_->Wait(longest); }
  Transport* transport() override { return inner_->transport(); }

  Traffic Take() { return std::exchange(traffic_, {}); }

 private:
  void Count(const std::string& bytes) {
    proto::Envelope envelope;
    if (envelope.ParseFromString(bytes) && envelope.kind() == proto::Envelope::HEARTBEAT) return;
    ++traffic_.messages;
    traffic_.bytes += std::ssize(bytes);
  }

  std::shared_ptr<Communicator> inner_;
  Traffic traffic_;
};

absl::StatusOr<Rounds> SaveAndLoad(const Location& folder, const std::shared_ptr<Counting>& comm) {
  const Sharding rows = Sharding::OnMesh({2}, Mesh::Line(2), {Shard(0)});
  State state = Map{{"w", DTensor(Placeholder({1}), rows)}, {"step", 1}};
  Rounds rounds;
  SK_RETURN_IF_ERROR(Save(state, folder / "first", {.comm = comm}).status());
  rounds.first_save = comm->Take();
  SK_RETURN_IF_ERROR(Save(state, folder / "later", {.comm = comm}).status());
  rounds.later_save = comm->Take();
  SK_RETURN_IF_ERROR(Load(state, folder / "later", {.comm = comm}).status());
  rounds.load = comm->Take();
  return rounds;
}

}  // namespace

absl::StatusOr<Rounds> CountRounds(const Location& folder) {
  const std::vector<std::shared_ptr<Communicator>> comms = Communicator::Threads(2);
  auto root =
      std::async(std::launch::async, SaveAndLoad, folder, std::make_shared<Counting>(comms[0]));
  absl::StatusOr<Rounds> rounds = SaveAndLoad(folder, std::make_shared<Counting>(comms[1]));
  SK_RETURN_IF_ERROR(root.get().status());
  return rounds;
}

}  // namespace shardkeep::bench

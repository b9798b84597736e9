#include "shardkeep/dcp/exchange/transport_driver.h"

#include <algorithm>
#include <array>
#include <set>
#include <thread>

#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

using Clock = Channel::Clock;
using std::chrono::microseconds;

// A transport cannot say when it wants to be polled, and some move data only while they are polled.
// So after a step's transfers start or finish, the driver polls without a break for kEagerness,
// about as long as a step takes. Then it sleeps ever longer between polls, up to kLongestBusyWait.
constexpr microseconds kEagerness(2000);
constexpr microseconds kLongestBusyWait(1000);
// How often Serve calls Operation::Watch, and how long it sleeps while no transfer is under way.
constexpr microseconds kLookInterval(5000);

}  // namespace

TransportDriver::TransportDriver(Operation& operation, Transport& transport,
                                 std::span<const Step> steps)
    : operation_(operation), transport_(transport) {
  for (const Step& step : steps) {
    if (!step.messages.empty()) pending_steps_.push_back({&step});
  }
}

absl::Status TransportDriver::Carry(const Step& step, std::vector<Transfer> transfers,
                                    std::shared_ptr<const void> memory) {
  std::unique_lock lock(mutex_);
  const auto mine = std::ranges::lower_bound(pending_steps_, &step, {}, &PendingStep::step);
  const size_t turn = mine - pending_steps_.begin();
  mine->transfers = std::move(transfers);
  mine->memory = std::move(memory);
  news_ = true;
  for_caller_.notify_one();
  for_workers_.wait(lock, [&] { return finished_ > turn || outcome_.has_value(); });
  return finished_ > turn ? absl::OkStatus() : Cancelled();
}

void TransportDriver::Close(const absl::Status& outcome) {
  const std::scoped_lock lock(mutex_);
  if (!outcome_) outcome_ = outcome;
  news_ = true;
  for_caller_.notify_one();
  for_workers_.notify_all();
}

absl::Status TransportDriver::Start(std::vector<Transfer> group) {
  ++under_way_;
  last_event_ = Clock::now();
  absl::Status status = transport_.Start(std::move(group));
  broken_ |= !status.ok();
  return status.ok() ? status : Blame(status);
}

absl::StatusOr<int> TransportDriver::Poll() {
  absl::StatusOr<int> finished = transport_.Poll();
  broken_ |= !finished.ok();
  if (!finished.ok()) return Blame(finished.status());
  if (*finished > 0) {
    under_way_ -= *finished;
    last_event_ = Clock::now();
  }
  return finished;
}

void TransportDriver::Pause() {
  const auto quiet = std::chrono::duration_cast<microseconds>(Clock::now() - last_event_);
  if (under_way_ > 0 && quiet < kEagerness) return std::this_thread::yield();
  std::unique_lock lock(mutex_);
  for_caller_.wait_for(lock,
                       under_way_ > 0 ? std::min(quiet / 32, kLongestBusyWait) : kLookInterval,
                       [&] { return std::exchange(news_, false); });
}

absl::Status TransportDriver::Blame(const absl::Status& failure) const {
  if (finished_ == started_) return Within("while connecting or clearing up", failure);
  const std::vector<Message>& messages = pending_steps_[finished_].step->messages;
  std::set<int> peers;
  for (const Message& message : messages) peers.insert(message.peer);
  const bool broadcast = messages[0].kind == Transfer::Kind::kBroadcast;
  return Within((broadcast ? "in a broadcast from " : "in a transfer with ") +
                    RankList({peers.begin(), peers.end()}),
                failure);
}

absl::Status TransportDriver::Standstill() const {
  return Blame(absl::DeadlineExceededError("no rank has made progress for " +
                                           Seconds(operation_.options().timeouts.stalled)));
}

absl::Status TransportDriver::Await(Operation& operation) {
  while (true) {
    SK_ASSIGN_OR_RETURN(const int finished, Poll());
    if (finished > 0) operation.workers().Tick();
    if (under_way_ == 0) return absl::OkStatus();
    SK_RETURN_IF_ERROR(operation.Watch(false));
    if (operation.IsAtStandstill()) return Standstill();
    Pause();
  }
}

absl::Status TransportDriver::ReserveScratch() {
  while (scratch_->size() < 2) {
    SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::On(transport_.device()));
    scratch_->push_back(std::move(buffer));
  }
  return absl::OkStatus();
}

absl::Status TransportDriver::Open() {
  operation_.workers().Tick();
  SK_RETURN_IF_ERROR(Start({}));
  SK_RETURN_IF_ERROR(Await(operation_));
  return operation_.Barrier();
}

absl::Status TransportDriver::Serve(absl::FunctionRef<bool()> busy) {
  Clock::time_point watched;
  for (bool closed = false; !closed;) {
    std::unique_lock lock(mutex_);
    SK_RETURN_IF_ERROR(outcome_.value_or(absl::OkStatus()));
    closed = outcome_.has_value();
    while (started_ < pending_steps_.size()) {
      std::optional<std::vector<Transfer>> group = std::move(pending_steps_[started_].transfers);
      if (!group) break;
      ++started_;
      lock.unlock();
      SK_RETURN_IF_ERROR(Start(*std::move(group)));
      lock.lock();
    }
    lock.unlock();

    SK_ASSIGN_OR_RETURN(const int finished, Poll());
    if (finished > 0) {
      const std::scoped_lock relock(mutex_);
      for (int i = 0; i < finished; ++i) pending_steps_[finished_++].memory = nullptr;
      for_workers_.notify_all();
    }
    if (closed || Clock::now() - watched > kLookInterval) {
      watched = Clock::now();
      SK_RETURN_IF_ERROR(operation_.Watch(busy()));
      if (under_way_ > 0 && operation_.IsAtStandstill()) return Standstill();
    }
    if (finished == 0 && !closed) Pause();
  }
  return absl::OkStatus();
}

absl::Status TransportDriver::Drain(Operation& cleanup) {
  if (broken_) return absl::UnavailableError("the transport has failed");
  using Numbers = std::vector<int64_t>;
  const int64_t own = started_ > 0 ? pending_steps_[started_ - 1].step->number : -1;
  SK_ASSIGN_OR_RETURN(const Numbers reached,
                      cleanup.Round<Numbers>(own, [](const Numbers& all) { return all; }));
  const int64_t furthest = std::ranges::max(reached);

  std::vector<Buffer>& scratch = *scratch_;
  for (size_t next = started_; next < pending_steps_.size(); ++next) {
    const Step& step = *pending_steps_[next].step;
    if (step.number > furthest) break;
    SK_RETURN_IF_ERROR(ReserveScratch());
    std::array<std::byte*, 2> free = {scratch[0].data(), scratch[1].data()};
    std::vector<Transfer> group;
    for (const Message& message : step.messages) {
      if (message.kind != Transfer::Kind::kBroadcast && reached[message.peer] < step.number)
        continue;
      std::byte*& data = free[message.outgoing ? 1 : 0];
      group.push_back({message.kind, message.peer, {data, data + message.bytes}});
      data += message.bytes;
    }
    if (group.empty()) continue;
    SK_RETURN_IF_ERROR(Start(std::move(group)));
    SK_RETURN_IF_ERROR(Await(cleanup));
  }
  SK_RETURN_IF_ERROR(Await(cleanup));
  return cleanup.Barrier();
}

bool TransportDriver::Recover(const absl::Status& verdict) {
  Close(verdict);
  const auto drain = [&](Operation& cleanup) { return Drain(cleanup); };
  // An error of the clean-up is dropped: the caller gets the verdict in any case.
  if (!absl::IsDeadlineExceeded(verdict) && operation_.RunCleanup(drain).ok()) return true;
  if (!transport_.Abort()) operation_.Abandon();
  operation_.RetainIfAbandoned(scratch_);
  const std::scoped_lock lock(mutex_);
  for (size_t i = finished_; i < started_; ++i)
    operation_.RetainIfAbandoned(pending_steps_[i].memory);
  return false;
}

}  // namespace shardkeep

#include "shardkeep/dcp/tier/mirror.h"

#include <future>
#include <map>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/exchange/transport_driver.h"

namespace shardkeep {
namespace {

// Up to one buffer of a file, on its way to or from another rank.
struct Stretch {
  std::shared_ptr<LocalFile> file;
  Range bytes;
  // Only for a stretch that is not in the file's memory.
  std::optional<Buffer> buffer;

  std::span<std::byte> Place() {
    const std::span<std::byte> memory = file->Memory();
    if (bytes.stop <= std::ssize(memory)) return memory.subspan(bytes.start, bytes.size());
    return buffer.emplace().first(bytes.size());
  }
};

// The n-th stretch of a route travels in step n * lanes + lane. Both ends work that number out by
// themselves, and no step has more than one stretch for a rank to send and one to receive.
class Mirroring {
 public:
  explicit Mirroring(int lanes) : lanes_(lanes) {}

  void Add(const MirrorRoute& route, bool outgoing, std::span<const MirroredFile> files) {
    int64_t number = route.lane;
    for (const auto& [file, size] : files) {
      for (int64_t start = 0; start < size; start += kBufferSize, number += lanes_) {
        const Range bytes{start, std::min(size, start + kBufferSize)};
        auto& [step, stretches] = planned_[number];
        step.number = number;
        step.messages.push_back({outgoing ? Transfer::Kind::kSend : Transfer::Kind::kReceive,
                                 route.peer, outgoing, bytes.size()});
        stretches.push_back({file, bytes});
      }
    }
  }

  absl::Status Run(Operation& operation, Transport& transport) {
    std::vector<Step> steps;
    steps.reserve(planned_.size());
    for (const auto& [number, planned] : planned_) steps.push_back(planned.first);
    TransportDriver driver(operation, transport, steps);
    const auto move = [&](int64_t i) {
      absl::Status status = Guarded([&] { return Move(driver, steps[i]); });
      if (!status.ok()) driver.Close(status);
      return status;
    };
    std::future<void> moving;
    absl::Status status = Guarded([&] {
      moving = std::async(std::launch::async, [&] {
        driver.Close(operation.workers().ForEach(std::ssize(steps), 2, move));
      });
      SK_RETURN_IF_ERROR(driver.Serve([] { return false; }));
      return operation.Barrier();
    });
    if (status.ok()) return status;
    absl::Status verdict = operation.Fail(status);
    driver.Recover(verdict);
    return verdict;
  }

 private:
  absl::Status Move(TransportDriver& driver, const Step& step) {
    const auto stretches =
        std::make_shared<std::vector<Stretch>>(std::move(planned_.at(step.number).second));
    std::vector<Transfer> transfers;
    for (size_t i = 0; i < stretches->size(); ++i) {
      Stretch& stretch = (*stretches)[i];
      const Message& message = step.messages[i];
      const std::span<std::byte> place = stretch.Place();
      if (message.outgoing && stretch.buffer) {
        stretch.file->Fail(
            stretch.file->reader()->ReadAt(stretch.bytes.start, place, Caching::kBypass));
      }
      transfers.push_back({message.kind, message.peer, place});
    }
    SK_RETURN_IF_ERROR(driver.Carry(step, transfers, stretches));
    for (size_t i = 0; i < stretches->size(); ++i) {
      const Stretch& stretch = (*stretches)[i];
      if (step.messages[i].outgoing) continue;
      SK_RETURN_IF_ERROR(stretch.file->WriteAt(stretch.bytes.start, transfers[i].bytes));
    }
    return absl::OkStatus();
  }

  int lanes_;
  // Each step, with a stretch for each of its messages.
  std::map<int64_t, std::pair<Step, std::vector<Stretch>>> planned_;
};

}  // namespace

absl::Status ConnectMirrors(Operation& operation, Transport& transport) {
  TransportDriver driver(operation, transport, {});
  absl::Status status = driver.Open();
  if (status.ok()) return status;
  absl::Status verdict = operation.Fail(status);
  driver.Recover(verdict);
  return verdict;
}

absl::Status Mirror(Operation& operation, Transport& transport, const MirrorRoutes& routes,
                    std::span<const MirroredFile> own,
                    const std::vector<std::vector<MirroredFile>>& received) {
  Mirroring mirroring(routes.lanes);
  for (const MirrorRoute& route : routes.outgoing) mirroring.Add(route, true, own);
  for (size_t i = 0; i < received.size(); ++i)
    mirroring.Add(routes.incoming[i], false, received[i]);
  SK_RETURN_IF_ERROR(mirroring.Run(operation, transport));
  return operation.Work([&] {
    for (const std::vector<MirroredFile>& files : received) {
      for (const MirroredFile& mirror : files) SK_RETURN_IF_ERROR(mirror.file->Finish());
    }
    return absl::OkStatus();
  });
}

}  // namespace shardkeep

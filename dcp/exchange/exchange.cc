#include "shardkeep/dcp/exchange/exchange.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/exchange/read_ahead.h"
#include "shardkeep/dcp/exchange/transport_choice.h"
#include "shardkeep/dcp/exchange/transport_driver.h"
#include "shardkeep/dcp/exchange/waves.h"
#include "shardkeep/dcp/pipeline/copier.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {
namespace {

int64_t BytesOf(const Step& step) {
  int64_t bytes = 0;
  for (const Message& message : step.messages) bytes += message.bytes;
  for (const Item& item : step.own) bytes += item.bytes;
  return bytes;
}

// One rank's part of an exchange. Some threads read from files, a batch (one buffer) at a time,
// others take one step each, and the caller's thread drives the transport.
class Pipeline {
 public:
  Pipeline(Operation& operation, Supply& supply, std::span<const ReadRequest> requests,
           const Caster* caster, const Schedule& schedule, Transport& transport, Device* device)
      : operation_(operation),
        workers_(operation.workers()),
        supply_(supply),
        requests_(requests),
        caster_(caster),
        schedule_(schedule),
        transport_device_(transport.device()),
        device_(transport_device_ != nullptr ? transport_device_ : device),
        batches_(supply.reads() ? schedule.batches : 0),
        buffers_(2 + (device_ != nullptr ? 1 : 0) + (batches_ > 0 ? 1 : 0)),
        driver_(operation, transport, schedule.steps),
        read_ahead_(schedule, workers_.ThreadsFor(buffers_)) {}

  absl::Status Run(absl::FunctionRef<void()> before_writing) {
    std::future<void> reading;
    std::future<void> moving;
    absl::Status status = Guarded([&] {
      if (absl::Status opened = Open(); !opened.ok()) {
        return absl::IsDeadlineExceeded(opened) ? opened : Tagged(opened, kNoTransportTag);
      }
      before_writing();
      for (const Step& step : schedule_.steps) workers_.Expect(BytesOf(step));
      reading = std::async(std::launch::async, [&] { ReadAll(); });
      moving = std::async(std::launch::async, [&] { MoveAll(); });
      SK_RETURN_IF_ERROR(driver_.Serve([&] { return busy_ > 0; }));
      return operation_.Barrier();
    });
    if (status.ok()) return status;

    // The threads are joined only on return, by the destructors of the futures, since one may be
    // waiting for a GPU that waits for the transport.
    absl::Status verdict = operation_.Fail(status);
    read_ahead_.Close();
    if (!driver_.Recover(verdict) && transport_device_ != nullptr)
      operation_.session().device_transport.reset();
    return verdict;
  }

 private:
  // The buffers that the transport may touch in one step.
  struct Memory {
    std::shared_ptr<const Buffer> batch;
    // The staging buffers and the bytes used of each: index 0 for incoming messages, and 1 for
    // outgoing ones.
    std::array<std::optional<Buffer>, 2> staging;
    std::array<int64_t, 2> used = {0, 0};
  };
  using Runs = absl::InlinedVector<Region, 1>;

  absl::Status Open() {
    if (transport_device_ != nullptr) {
      std::vector<Buffer> stock;
      SK_RETURN_IF_ERROR(operation_.Work([&] {
        SK_RETURN_IF_ERROR(FillPools(stock));
        // The transport may use the caller's tensors, and has a stream of its own.
        return transport_device_->Finish();
      }));
      // Once one rank starts to connect, all must.
      SK_RETURN_IF_ERROR(operation_.Barrier());
    }
    return driver_.Open();
  }

  // Allocates into `stock` the buffers that the exchange will need, so that they are in the pools
  // before any transfer starts. Allocating or pinning later could wait for a GPU, and so for a
  // transfer that waits for this rank.
  absl::Status FillPools(std::vector<Buffer>& stock) {
    const int most = workers_.ThreadsFor(buffers_);
    const int64_t threads = std::min<int64_t>(most, std::ssize(schedule_.steps));
    const int64_t pinned = threads + std::min(most, batches_);
    for (int64_t i = 0; i < pinned + 2 * threads; ++i) {
      SK_ASSIGN_OR_RETURN(Buffer buffer, i < pinned ? Buffer::For(transport_device_)
                                                    : Buffer::On(transport_device_));
      stock.push_back(std::move(buffer));
    }
    return threads == 0 ? absl::OkStatus() : driver_.ReserveScratch();
  }

  // Runs work that needs no other rank, and to which `timeouts.stalled` therefore applies.
  absl::Status Busy(absl::FunctionRef<absl::Status()> work) {
    ++busy_;
    const absl::Cleanup done = [&] { --busy_; };
    return work();
  }

  // Runs numbered tasks on the workers. A task's failure closes the driver at once, because other
  // threads may be waiting for that task.
  absl::Status ForEach(int64_t count, absl::FunctionRef<absl::Status(int64_t)> task) {
    const auto report = [&](absl::FunctionRef<absl::Status()> work) {
      absl::Status status = Guarded(work);
      if (!status.ok()) driver_.Close(status);
      return status;
    };
    return report([&] {
      return workers_.ForEach(count, buffers_,
                              [&](int64_t i) { return report([&] { return task(i); }); });
    });
  }

  // Reads this rank's batches into `read_ahead_`.
  void ReadAll() {
    ForEach(batches_, [&](int64_t number) {
      const auto batch = static_cast<int>(number);
      if (!read_ahead_.AwaitRoom(batch)) return Cancelled();
      return Busy([&]() -> absl::Status {
        SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(device_));
        SK_RETURN_IF_ERROR(supply_.Read(batch, buffer.data()));
        read_ahead_.Put(batch, std::move(buffer));
        return absl::OkStatus();
      });
    }).IgnoreError();  // ForEach has passed any error to the driver.
  }

  // Runs all of this rank's steps, and then closes the driver with the outcome.
  void MoveAll() {
    driver_.Close(ForEach(std::ssize(schedule_.steps), [&](int64_t number) {
      const Step& step = schedule_.steps[number];
      SK_RETURN_IF_ERROR(Move(step));
      if (batches_ > 0 && step.batch >= 0) read_ahead_.Release(step.batch);
      workers_.Advance(BytesOf(step));
      return absl::OkStatus();
    }));
  }

  // Runs one step: packs its outgoing messages, waits for its transfers, and unpacks what came in.
  absl::Status Move(const Step& step) {
    const auto memory = std::make_shared<Memory>();
    if (batches_ > 0 && step.batch >= 0) {
      memory->batch = read_ahead_.Take(step.batch);
      if (memory->batch == nullptr) return Cancelled();
    }
    if (step.messages.empty()) return Busy([&] { return CopyOwn(step, *memory); });

    std::vector<Transfer> transfers;
    std::vector<std::pair<const Message*, std::byte*>> staged;
    SK_RETURN_IF_ERROR(Busy([&]() -> absl::Status {
      Copier copier;
      for (const Message& message : step.messages) {
        std::byte* data = InPlace(message, *memory);
        if (data == nullptr) {
          SK_ASSIGN_OR_RETURN(data, Stage(message, *memory));
          if (message.outgoing) SK_RETURN_IF_ERROR(Copy(message, data, *memory, copier));
          if (!message.outgoing) staged.emplace_back(&message, data);
        }
        transfers.push_back({message.kind, message.peer, {data, data + message.bytes}});
      }
      return copier.Finish();
    }));
    SK_RETURN_IF_ERROR(driver_.Carry(step, std::move(transfers), memory));
    return Busy([&] {
      Copier copier(caster_);
      for (const auto& [message, data] : staged) {
        SK_RETURN_IF_ERROR(Copy(*message, data, *memory, copier));
      }
      return copier.Finish();
    });
  }

  // Returns the regions that an item's elements come from (if `outgoing`) or go to, in the order of
  // the elements.
  Runs RunsOf(const Item& item, bool outgoing, const Memory& memory) const {
    const auto locate = [&](const Box& box) {
      if (!outgoing) return requests_[item.request].into.Part(box);
      return supply_.Find(item.portion, box, memory.batch ? memory.batch->data() : nullptr);
    };
    const Box wanted = outgoing ? schedule_.orders[item.portion.order].request.into.box
                                : requests_[item.request].Wanted();
    Runs runs;
    for (const Box& box : FlatRangeBoxes(wanted, item.portion.elements))
      runs.push_back(locate(box));
    return runs;
  }

  // Returns the address of a message's elements if the transport can use them where they are.
  // Returns null if they must pass through a staging buffer.
  std::byte* InPlace(const Message& message, const Memory& memory) const {
    const Item& item = message.items[0];
    if (message.items.size() > 1) return nullptr;
    const Runs runs = RunsOf(item, message.outgoing, memory);
    if (runs[0].device != transport_device_) return nullptr;
    if (!message.outgoing && runs[0].dtype != requests_[item.request].dtype) return nullptr;
    const std::byte* next = runs[0].data;
    for (const Region& run : runs) {
      if (run.data != next || !IsPacked(run.box.shape, run.strides)) return nullptr;
      next += run.bytes();
    }
    return runs[0].data;
  }

  // Returns room for a message in one of the step's staging buffers.
  absl::StatusOr<std::byte*> Stage(const Message& message, Memory& memory) const {
    const int side = message.outgoing ? 1 : 0;
    std::optional<Buffer>& buffer = memory.staging[side];
    if (!buffer) {
      SK_ASSIGN_OR_RETURN(buffer, transport_device_ != nullptr ? Buffer::On(transport_device_)
                                                               : Buffer::For(device_));
    }
    return buffer->data() + std::exchange(memory.used[side], memory.used[side] + message.bytes);
  }

  // Packs the items of an outgoing message into `data`, or unpacks an incoming message from `data`.
  absl::Status Copy(const Message& message, std::byte* data, const Memory& memory,
                    Copier& copier) const {
    for (const Item& item : message.items) {
      for (const Region& run : RunsOf(item, message.outgoing, memory)) {
        const DType dtype = message.outgoing ? run.dtype : requests_[item.request].dtype;
        const Region staged = Region::InBuffer(run.box, data, dtype, transport_device_);
        SK_RETURN_IF_ERROR(message.outgoing
                               ? copier.Copy(run.box, run, staged)
                               : copier.Copy(run.box, staged, run, requests_[item.request].key));
        data += staged.bytes();
      }
    }
    return absl::OkStatus();
  }

  // Copies the items that this rank serves to itself.
  absl::Status CopyOwn(const Step& step, const Memory& memory) const {
    Copier copier(caster_);
    for (const Item& item : step.own) {
      const ReadRequest& request = requests_[item.request];
      for (const Region& run : RunsOf(item, true, memory)) {
        SK_RETURN_IF_ERROR(copier.Copy(run.box, run, request.into, request.key));
      }
    }
    return copier.Finish();
  }

  Operation& operation_;
  Workers& workers_;
  Supply& supply_;
  std::span<const ReadRequest> requests_;
  const Caster* caster_;
  const Schedule& schedule_;
  // `transport_device_` is the GPU whose memory the transport moves, or null for host memory.
  // `device_` is the GPU that host buffers are pinned for, or null.
  Device* transport_device_;
  Device* device_;
  // How many batches this rank reads. 0 if the supply is in memory.
  int batches_;
  // How many buffers each thread that takes steps counts for: two for messages, one for a Copier if
  // there is a GPU, and one in `read_ahead_` if batches are read.
  int buffers_;
  TransportDriver driver_;
  ReadAhead read_ahead_;
  // How many threads are inside Busy.
  std::atomic<int> busy_ = 0;
};

}  // namespace

absl::Status Exchange(Operation& operation, Supply& supply, std::span<ReadRequest> requests,
                      const Caster* caster, absl::FunctionRef<void()> before_writing,
                      Device* device) {
  if (device == nullptr) device = AnyDevice(requests);
  if (device == nullptr) device = supply.device();
  SK_ASSIGN_OR_RETURN(Waves waves, Waves::Agree(operation, supply, requests));
  Transport* transport = nullptr;
  for (int64_t wave = 0; wave < waves.count(); ++wave) {
    const std::span<ReadRequest> wanted = waves.Open(wave);
    SK_ASSIGN_OR_RETURN(const Schedule schedule, Schedule::Make(operation, supply, wanted));
    if (wave == 0) {
      SK_ASSIGN_OR_RETURN(transport, ChooseTransport(operation, device));
    }
    Pipeline pipeline(operation, supply, wanted, caster, schedule, *transport, device);
    SK_RETURN_IF_ERROR(pipeline.Run([&] {
      if (wave == 0) before_writing();
    }));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep

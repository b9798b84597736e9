// A checkpoint's files as the supply of an exchange.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "shardkeep/dcp/exchange/supply.h"

namespace shardkeep {

// Each block that any rank wants is read once.
class FileSupply final : public Supply {
 public:
  // If `shared`, every rank has the checkpoint, and they divide the reading. Otherwise it is null
  // on all but rank 0. Errors of reading pass through `explain`.
  FileSupply(CheckpointReader* checkpoint, bool shared,
             std::function<absl::Status(absl::Status)> explain)
      : checkpoint_(checkpoint), shared_(shared), explain_(std::move(explain)) {}

  absl::StatusOr<Routes> Route(Operation& operation,
                               std::span<const ReadRequest> requests) override;
  absl::StatusOr<std::vector<Batch>> Accept(std::span<Order> orders) override;
  bool reads() const override { return true; }
  absl::Status Read(int batch, std::byte* buffer) override;
  Region Find(const Portion& portion, const Box& box, std::byte* buffer) const override;

  int64_t bytes_read() const { return bytes_read_; }

 private:
  // A task, and its offset in the buffer of its batch.
  struct Placed {
    const ReadTask* task = nullptr;
    int64_t offset = 0;
  };

  absl::Status PlanOrders(std::span<Order> orders);
  // The cells of all files are numbered in a row.
  int64_t CellOf(const ReadTask& task) const;

  CheckpointReader* checkpoint_;
  bool shared_;
  std::function<absl::Status(absl::Status)> explain_;
  int rank_ = 0;
  std::vector<int64_t> first_cell_;
  // By cell.
  std::vector<int64_t> readers_;

  std::vector<ReadRequest> orders_;
  ReadPlan plan_;
  std::vector<std::vector<Placed>> batches_;
  std::atomic<int64_t> bytes_read_ = 0;
};

}  // namespace shardkeep

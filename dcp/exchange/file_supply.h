// A checkpoint's files as the supply of an exchange. dcp/load/load.cc makes a FileSupply for the
// load modes `exchange` and `rank0`.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "shardkeep/dcp/exchange/supply.h"

namespace shardkeep {

// Reads each block that any rank wants once in the whole job. The files are divided into cells of
// about one buffer (see CellSize), and one rank reads each cell.
class FileSupply final : public Supply {
 public:
  // If `shared`, every rank passes a `checkpoint`, and the ranks divide the reading. If not, rank 0
  // reads everything and `checkpoint` is null on the other ranks. `checkpoint` must outlive the
  // supply. The status of each read passes through `explain`, which may give a better error.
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

  // Finds the orders' pieces in the files, sizes the plain values, and sets `orders_` and `plan_`.
  absl::Status PlanOrders(std::span<Order> orders);
  // Returns the number of the cell in which `task` starts. The cells of all files are numbered
  // consecutively.
  int64_t CellOf(const ReadTask& task) const;

  CheckpointReader* checkpoint_;
  bool shared_;
  std::function<absl::Status(absl::Status)> explain_;
  int rank_ = 0;
  // The number of each file's first cell, followed by the total number of cells.
  std::vector<int64_t> first_cell_;
  // The rank that reads each cell, or -1 if no rank wants the cell. Empty unless `shared_`.
  std::vector<int64_t> readers_;

  std::vector<ReadRequest> orders_;
  ReadPlan plan_;
  // For each batch, the tasks of `plan_` that fill its buffer.
  std::vector<std::vector<Placed>> batches_;
  std::atomic<int64_t> bytes_read_ = 0;
};

}  // namespace shardkeep

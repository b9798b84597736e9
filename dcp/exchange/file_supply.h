// A checkpoint's files as the supply of an exchange. dcp/load/load.cc makes a FileSupply for the
// load modes `exchange` and `rank0`, and for a load from the local tier.
#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <vector>

#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/planner/reader_choice.h"

namespace shardkeep {

namespace proto {
class CellReaders;
class WantedCells;
}  // namespace proto

// Returns rank 0's choice of a reader for each cell that the ranks want.
proto::CellReaders AssignCells(const Grouped<proto::WantedCells>& all);

// Reads each block that any rank wants once in the whole job. The files are divided into cells of
// about one buffer (see CellSize), and one rank reads each cell.
class FileSupply final : public Supply {
 public:
  // If `shared`, every rank passes a `checkpoint`, and the ranks divide the reading. If not, rank 0
  // reads everything and `checkpoint` is null on the other ranks. `catalog` and `checkpoint` must
  // outlive the supply. `ranks` is the size of the job. The status of each read passes through
  // `explain`, which may give a better error.
  FileSupply(const Catalog& catalog, CheckpointReader* checkpoint, bool shared, int ranks,
             std::function<absl::Status(absl::Status)> explain)
      : catalog_(catalog),
        checkpoint_(checkpoint),
        shared_(shared),
        ranks_(ranks),
        explain_(std::move(explain)) {}

  // For a supply that is not `shared`, and has a `checkpoint` on every rank: makes this rank ask
  // the rank `readers[w]` for what rank w wrote.
  void SetReaders(std::vector<int> readers) { reader_of_writer_ = std::move(readers); }

  bool is_on_rank0() const override { return !shared_ && !reader_of_writer_; }
  int64_t WaveKey(const ReadRequest& request) const override;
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

  const Catalog& catalog_;
  CheckpointReader* checkpoint_;
  bool shared_;
  int ranks_;
  std::function<absl::Status(absl::Status)> explain_;
  int rank_ = 0;
  // The number of each file's first cell, followed by the total number of cells.
  std::vector<int64_t> first_cell_;
  // Empty unless `shared_`.
  Readers readers_;
  std::optional<std::vector<int>> reader_of_writer_;

  std::vector<ReadRequest> orders_;
  ReadPlan plan_;
  // For each batch, the tasks of `plan_` that fill its buffer.
  std::vector<std::vector<Placed>> batches_;
  std::atomic<int64_t> bytes_read_ = 0;
};

}  // namespace shardkeep

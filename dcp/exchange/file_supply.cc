#include "shardkeep/dcp/exchange/file_supply.h"

#include <algorithm>
#include <numeric>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// Returns how many elements of `wanted` come before element number `element` of `piece`, in
// row-major order.
int64_t WantedBefore(const Box& piece, const Box& wanted, int64_t element) {
  if (piece == wanted) return element;
  int64_t slice = piece.Volume();
  int64_t wanted_slice = wanted.Volume();
  int64_t count = 0;
  for (size_t d = 0; d < piece.shape.size(); ++d) {
    slice /= piece.shape[d];
    wanted_slice /= wanted.shape[d];
    const int64_t index = piece.offset[d] + element / slice - wanted.offset[d];
    count += std::clamp<int64_t>(index, 0, wanted.shape[d]) * wanted_slice;
    if (index < 0 || index >= wanted.shape[d]) break;
    element %= slice;
  }
  return count;
}

// Returns the wanted elements that lie in `segment`, numbered in row-major order of the wanted box.
Range WantedIn(const Segment& segment) {
  const ReadRequest& request = *segment.request;
  const auto before = [&](int64_t offset) {
    return WantedBefore(request.piece, request.into.box,
                        (offset - request.extent.offset) / SizeOf(request.dtype));
  };
  return {before(segment.bytes.start), before(segment.bytes.stop)};
}

// Joins the portions (runs of elements) of one request that continue each other, as the rows of a
// column do, and drops empty portions.
void Tidy(Batch& batch) {
  std::ranges::stable_sort(batch, {}, &Portion::order);
  Batch joined;
  for (const Portion& portion : batch) {
    Portion* last = joined.empty() ? nullptr : &joined.back();
    if (last != nullptr && last->order == portion.order && last->origin == portion.origin &&
        last->elements.stop == portion.elements.start) {
      last->elements.stop = portion.elements.stop;
    } else if (portion.elements.size() > 0) {
      joined.push_back(portion);
    }
  }
  batch = std::move(joined);
}

}  // namespace

proto::CellReaders AssignCells(const Grouped<proto::WantedCells>& all) {
  Grouped<std::vector<Range>> wanted{.group_of = all.group_of};
  for (const proto::WantedCells& runs : all.distinct) {
    std::vector<Range>& cells = wanted.distinct.emplace_back();
    for (int i = 0; i < runs.starts_size(); ++i) cells.push_back({runs.starts(i), runs.stops(i)});
  }
  const Readers readers = ChooseReaders(wanted);
  proto::CellReaders message;
  std::adjacent_difference(readers.starts.begin(), readers.starts.end(),
                           RepeatedFieldBackInserter(message.mutable_starts()));
  std::adjacent_difference(readers.ranks.begin(), readers.ranks.end(),
                           RepeatedFieldBackInserter(message.mutable_ranks()));
  return message;
}

// If the ranks share the reading, each has only its own requests to plan, and one wave will do.
// Otherwise the waves follow the files, so that few blocks are read in two of them. Each writer's
// entries are cut into so many bands that there are about as many keys as ranks.
int64_t FileSupply::WaveKey(const ReadRequest& request) const {
  if (!is_on_rank0()) return 0;
  const int64_t bands = CeilDiv(ranks_, catalog_.world_size);
  return request.writer * bands +
         catalog_.StoredAs(request.entry) * bands / std::ssize(catalog_.entries);
}

int64_t FileSupply::CellOf(const ReadTask& task) const {
  return first_cell_[task.file] + task.bytes.start / CellSize(*checkpoint_);
}

absl::StatusOr<Routes> FileSupply::Route(Operation& operation,
                                         std::span<const ReadRequest> requests) {
  rank_ = operation.rank();
  Routes routes;
  if (!shared_) {
    for (int r = 0; r < std::ssize(requests); ++r) {
      // The reader finds out if the index lists no file of the writer.
      const bool is_listed =
          reader_of_writer_ && requests[r].writer < std::ssize(*reader_of_writer_);
      routes[is_listed ? (*reader_of_writer_)[requests[r].writer] : 0].push_back(r);
    }
    return routes;
  }

  first_cell_ = {0};
  for (const CheckpointReader::File& file : checkpoint_->summary().files) {
    first_cell_.push_back(first_cell_.back() + CeilDiv(file.data_size, CellSize(*checkpoint_)));
  }
  SK_ASSIGN_OR_RETURN(const ReadPlan reads,
                      operation.WorkWithResult([&] { return PlanReads(*checkpoint_, requests); }));
  proto::WantedCells mine;
  for (const ReadTask& task : reads.tasks) {
    const int64_t cell = CellOf(task);
    if (mine.stops().empty() || *mine.stops().rbegin() < cell) {
      mine.add_starts(cell);
      mine.add_stops(cell);
    }
    *mine.mutable_stops()->rbegin() = cell + 1;
  }
  SK_ASSIGN_OR_RETURN(const auto answer,
                      operation.DistinctRound<proto::CellReaders>(mine, AssignCells));
  readers_ = {{answer.starts().begin(), answer.starts().end()},
              {answer.ranks().begin(), answer.ranks().end()}};
  std::partial_sum(readers_.starts.begin(), readers_.starts.end(), readers_.starts.begin());
  std::partial_sum(readers_.ranks.begin(), readers_.ranks.end(), readers_.ranks.begin());

  for (const ReadTask& task : reads.tasks) {
    std::vector<int>& route = routes[readers_.Of(CellOf(task))];
    for (const Segment& segment : task.segments) {
      const auto number = static_cast<int>(segment.request - requests.data());
      if (route.empty() || route.back() != number) route.push_back(number);
    }
  }
  for (auto& [reader, route] : routes) {
    std::ranges::sort(route);
    route.erase(std::ranges::unique(route).begin(), route.end());
  }
  return routes;
}

absl::Status FileSupply::PlanOrders(std::span<Order> orders) {
  orders_.clear();
  orders_.reserve(orders.size());
  for (auto& [request, unsized] : orders) {
    SK_RETURN_IF_ERROR(Locate(*checkpoint_, request));
    if (unsized) request.WantBytes(request.extent.size);
    orders_.push_back(request);
  }
  SK_ASSIGN_OR_RETURN(plan_, PlanReads(*checkpoint_, orders_));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Batch>> FileSupply::Accept(std::span<Order> orders) {
  batches_.clear();
  std::vector<Batch> batches;
  if (orders.empty()) return batches;
  SK_RETURN_IF_ERROR(explain_(PlanOrders(orders)));

  int64_t used = kBufferSize;
  for (const ReadTask& task : plan_.tasks) {
    if (shared_ && readers_.Of(CellOf(task)) != rank_) continue;
    if (used + task.bytes.size() > kBufferSize) {
      batches_.emplace_back();
      batches.emplace_back();
      used = 0;
    }
    batches_.back().push_back({&task, used});
    for (const Segment& segment : task.segments) {
      batches.back().push_back({static_cast<int>(segment.request - orders_.data()),
                                WantedIn(segment),
                                used + segment.request->extent.offset - task.bytes.start});
    }
    used += RoundUp(task.bytes.size(), kIoAlignment);
  }
  for (Batch& batch : batches) Tidy(batch);
  return batches;
}

absl::Status FileSupply::Read(int batch, std::byte* buffer) {
  for (const auto& [task, offset] : batches_[batch]) {
    SK_RETURN_IF_ERROR(explain_(ReadBlocks(*checkpoint_, *task, buffer + offset)));
    bytes_read_ += task->bytes.size();
  }
  return absl::OkStatus();
}

Region FileSupply::Find(const Portion& portion, const Box& box, std::byte* buffer) const {
  const ReadRequest& order = orders_[portion.order];
  Dims strides = RowMajorStrides(order.piece.shape);
  const int64_t skipped = Displacement(order.piece.offset, box.offset, strides);
  return {box,         buffer + (portion.origin + skipped * SizeOf(order.dtype)),
          order.dtype, std::move(strides),
          nullptr,     true};
}

}  // namespace shardkeep

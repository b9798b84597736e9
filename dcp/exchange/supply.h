// Supply: the data that a rank serves in an exchange. FileSupply serves files that the rank reads,
// and LiveState (dcp/load/source/live_state.h) serves tensors that it holds. Schedule::Make and
// Exchange call this interface.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/read_plan.h"

namespace shardkeep {

class Operation;

// A request of one or more ranks, as the serving rank sees it. `request.into` has no memory, only
// the wanted box, which lies inside the piece.
struct Order {
  ReadRequest request;
  // Whether the order is for a plain value, whose size the supply has to find out.
  bool unsized = false;
};

// A run of the elements that an order wants, numbered in row-major order of the wanted box.
struct Portion {
  // The position of the order in the list that Supply::Accept was given.
  int order = 0;
  Range elements;
  // For files: the offset in the batch's buffer at which the whole piece would start. Negative if
  // the piece starts far enough before the bytes that the batch holds.
  int64_t origin = 0;
};

// The portions that become available together. For files, those that are read into one buffer.
using Batch = std::vector<Portion>;

// For each serving rank, the positions of the requests that it serves all or part of, in increasing
// order.
using Routes = std::map<int, std::vector<int>>;

class Supply {
 public:
  virtual ~Supply() = default;

  // Returns whether rank 0 serves every request.
  virtual bool is_on_rank0() const = 0;
  // Returns a number by which requests are put into waves (see waves.h), the same on every rank.
  // Requests whose numbers are equal go into one wave, and those whose numbers are close often do.
  virtual int64_t WaveKey(const ReadRequest& request) const = 0;

  // Collective. Returns which ranks serve each of this rank's `requests`.
  virtual absl::StatusOr<Routes> Route(Operation& operation,
                                       std::span<const ReadRequest> requests) = 0;

  // Takes the orders that this rank is to serve, and sizes the unsized ones. Returns this rank's
  // part of the orders, divided into batches. Read and Find then refer to these orders and batches,
  // and are called from several threads at once.
  virtual absl::StatusOr<std::vector<Batch>> Accept(std::span<Order> orders) = 0;

  // Returns whether each batch must be read into a buffer with Read before Find can be used.
  virtual bool reads() const { return false; }
  virtual absl::Status Read(int /*batch*/, std::byte* /*buffer*/) { return absl::OkStatus(); }

  // Returns the memory that holds `box`, which is a box of the elements of `portion`. `buffer` is
  // the one that Read filled for the portion's batch, or null if the supply does not read.
  virtual Region Find(const Portion& portion, const Box& box, std::byte* buffer) const = 0;

  // Returns a GPU that holds some of the supply's tensors, or null if there is none.
  virtual Device* device() const { return nullptr; }
};

}  // namespace shardkeep

// What the ranks have to give in an exchange: files that they read, or tensors that they hold.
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

// A request of one or more ranks, as the rank that serves it sees it: its region has only a box,
// which lies in the piece.
struct Order {
  ReadRequest request;
  // Whether it is for a plain value, of a size that the supply has to find out.
  bool unsized = false;
};

// Some of the elements that an order wants, numbered in row-major order of the wanted box.
struct Portion {
  int order = 0;
  Range elements;
  // For files: the offset in the batch's buffer at which the whole piece would start.
  int64_t origin = 0;
};

// The portions that become available together.
using Batch = std::vector<Portion>;

// For each serving rank, the numbers of the requests that it has a part of, in increasing order.
using Routes = std::map<int, std::vector<int>>;

class Supply {
 public:
  virtual ~Supply() = default;

  // Collective.
  virtual absl::StatusOr<Routes> Route(Operation& operation,
                                       std::span<const ReadRequest> requests) = 0;

  // Takes this rank's orders, sizes those that need it, and divides its part of them into batches.
  // What follows is about these orders, and is called from several threads at once.
  virtual absl::StatusOr<std::vector<Batch>> Accept(std::span<Order> orders) = 0;

  // Whether a batch must first be read into a buffer.
  virtual bool reads() const { return false; }
  virtual absl::Status Read(int /*batch*/, std::byte* /*buffer*/) { return absl::OkStatus(); }

  // Where a box of a portion's elements is.
  virtual Region Find(const Portion& portion, const Box& box, std::byte* buffer) const = 0;

  // A GPU that this rank has tensors on, or null.
  virtual Device* device() const { return nullptr; }
};

}  // namespace shardkeep

// Reads a checkpoint's tensors and sums them up, with the ranks sharing the work. Inspect and
// Verify call these functions.
#pragma once

#include <cstring>
#include <span>
#include <type_traits>
#include <vector>

#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// Collective. Returns, for each of `entries`, the statistics of the tensors in it: one for an
// ordinary tensor, one for each copy if they differ, any number for a per-rank entry, and none for
// a plain value. Tied tensors are read once.
absl::StatusOr<std::vector<std::vector<TensorStats>>> StatsOfEntries(Operation& operation,
                                                                     CheckpointReader& checkpoint,
                                                                     std::span<const int> entries);

// Collective. Returns, on every rank, the items of all ranks in rank order. An item travels as its
// bytes, since all ranks run one release.
template <typename T>
  requires std::is_trivially_copyable_v<T>
absl::StatusOr<std::vector<T>> CollectItems(Operation& operation, const std::vector<T>& own) {
  const std::string bytes(reinterpret_cast<const char*>(own.data()), own.size() * sizeof(T));
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> all, operation.Collect({bytes}));
  std::vector<T> items;
  for (const std::string& theirs : all) {
    for (size_t at = 0; at + sizeof(T) <= theirs.size(); at += sizeof(T)) {
      std::memcpy(static_cast<void*>(&items.emplace_back()), theirs.data() + at, sizeof(T));
    }
  }
  return items;
}

}  // namespace shardkeep

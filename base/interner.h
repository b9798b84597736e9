// Interner numbers distinct values from 0, in the order of their first appearance. planner/ uses it
// to encode each mesh and layout once, and LoadSource to group equal payloads.
#pragma once

#include <utility>

#include "absl/container/flat_hash_map.h"

namespace shardkeep {

template <typename T>
class Interner {
 public:
  // Returns the number of `value`, and true if this call is the first to add the value.
  std::pair<int, bool> Add(const T& value) {
    const auto [found, added] = numbers_.try_emplace(value, static_cast<int>(numbers_.size()));
    return {found->second, added};
  }

 private:
  absl::flat_hash_map<T, int> numbers_;
};

}  // namespace shardkeep

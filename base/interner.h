// Numbering distinct values in the order of their first appearance.
#pragma once

#include <utility>

#include "absl/container/flat_hash_map.h"

namespace shardkeep {

template <typename T>
class Interner {
 public:
  // The number of `value`, and whether it is new.
  std::pair<int, bool> Add(const T& value) {
    const auto [found, added] = numbers_.try_emplace(value, static_cast<int>(numbers_.size()));
    return {found->second, added};
  }

 private:
  absl::flat_hash_map<T, int> numbers_;
};

}  // namespace shardkeep

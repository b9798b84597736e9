// Huge pages, which make large new memory much quicker to fill. The pipeline's buffers, and the
// tensors that a load makes, use them.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>

namespace shardkeep {

inline constexpr size_t kHugePage = 2 << 20;

// Asks the kernel to back `memory` with huge pages. Returns the first whole huge page in it, or
// null if there is none.
inline std::byte* AskForHugePages(void* memory, size_t size) {
  const size_t lead = -reinterpret_cast<uintptr_t>(memory) % kHugePage;
  if (size < lead + kHugePage) return nullptr;
  std::byte* first = static_cast<std::byte*>(memory) + lead;
  ::madvise(first, (size - lead) / kHugePage * kHugePage, MADV_HUGEPAGE);
  return first;
}

}  // namespace shardkeep

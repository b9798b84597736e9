// What the process is using at the moment, for the tests of leaks.
#pragma once

#include <malloc.h>

#include <algorithm>

#include "support/checks.h"

namespace shardkeep::testing {

struct Usage {
  // A sanitizer's allocator reports 0, and finds leaks by itself.
  int64_t heap = static_cast<int64_t>(::mallinfo2().uordblks + ::mallinfo2().hblkhd);
  int64_t threads = std::ssize(FilesIn("/proc/self/task"));
  int64_t descriptors = std::ssize(FilesIn("/proc/self/fd"));
  int64_t mappings = std::ranges::count(FileContents("/proc/self/maps"), '\n');
};

}  // namespace shardkeep::testing

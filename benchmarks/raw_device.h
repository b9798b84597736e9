// The baseline for the save and load benchmarks: moving bytes between a file and reused buffers,
// and nothing else. worker.cc calls these functions for the commands `write`, `read` and `fill`.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shardkeep::bench {

struct RawMode {
  // Whether to use direct I/O rather than the page cache.
  bool direct = true;
  int threads = 1;
};

// RawWrite creates and syncs a file of `size` bytes, and RawRead reads one. Both round `size` up to
// whole pages, and throw std::system_error if a system call fails.
void RawWrite(const std::string& path, int64_t size, RawMode mode);
void RawRead(const std::string& path, int64_t size, RawMode mode);

// Reads the start of a file through the page cache until `parts` are full, one after the other.
void RawFill(const std::string& path, const std::vector<std::span<std::byte>>& parts, int threads);

}  // namespace shardkeep::bench

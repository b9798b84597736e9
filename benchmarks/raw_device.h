// The limit of the machine: moving bytes between a file and a reused buffer, and nothing else.
#pragma once

#include <cstdint>
#include <string>

namespace shardkeep::bench {

struct RawMode {
  bool direct = true;
  int threads = 1;
};

// Both throw std::system_error. The file is synced, and is rounded up to whole pages.
void RawWrite(const std::string& path, int64_t size, RawMode mode);
void RawRead(const std::string& path, int64_t size, RawMode mode);

}  // namespace shardkeep::bench

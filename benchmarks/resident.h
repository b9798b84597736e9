// The resident memory of this process. Unlike getrusage's, these figures owe nothing to its parent.
#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>

namespace shardkeep::bench {

// A field of /proc/self/status, such as "VmHWM:".
inline int64_t StatusBytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kib) return kib << 10;
  }
  throw std::runtime_error("/proc/self/status has no " + field);
}

}  // namespace shardkeep::bench

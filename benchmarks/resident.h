// Reads the resident memory of this process, for the peaks that plan.cc and worker.cc report.
// Unlike getrusage's figures, these do not include a peak inherited from the parent process.
#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>

namespace shardkeep::bench {

// Returns a field of /proc/self/status, such as "VmHWM:", in bytes. Throws if there is no such
// field.
inline int64_t StatusBytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  int64_t kib = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kib) return kib << 10;
  }
  throw std::runtime_error("/proc/self/status has no " + field);
}

}  // namespace shardkeep::bench

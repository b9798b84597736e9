// The limit for a gather or a scatter: as many bytes, from one buffer on each rank, in one MPI
// call.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shardkeep::bench {

// Collective.
class BareTransport {
 public:
  explicit BareTransport(int64_t own_bytes);
  BareTransport(const BareTransport&) = delete;
  BareTransport& operator=(const BareTransport&) = delete;
  ~BareTransport();

  // The first fills new memory, as a real gather must.
  void Gather();
  void Scatter();

 private:
  // In units of 4 KiB, which keeps them within an int.
  std::vector<int> counts_;
  std::vector<int> offsets_;
  int rank_ = 0;
  std::span<std::byte> own_;
  std::span<std::byte> whole_;
};

}  // namespace shardkeep::bench

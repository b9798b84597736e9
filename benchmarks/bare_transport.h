// BareTransport is the baseline for the gather and scatter benchmarks: it moves as many bytes as
// they do, from one buffer on each rank, in one MPI call. worker.cc calls it for the `bare`
// command.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace shardkeep::bench {

// The constructor, Gather and Scatter are collective over MPI_COMM_WORLD.
class BareTransport {
 public:
  explicit BareTransport(int64_t own_bytes);
  BareTransport(const BareTransport&) = delete;
  BareTransport& operator=(const BareTransport&) = delete;
  ~BareTransport();

  // Gathers all ranks' bytes on rank 0. The first call fills untouched memory, as a real gather
  // must, and later calls reuse that memory.
  void Gather();
  // Sends the gathered bytes back from rank 0. Gather must have been called.
  void Scatter();

 private:
  // Each rank's size and offset in `whole_`, in units of 4 KiB, which keeps them within an int.
  std::vector<int> counts_;
  std::vector<int> offsets_;
  int rank_ = 0;
  std::span<std::byte> own_;
  std::span<std::byte> whole_;
};

}  // namespace shardkeep::bench

// Keeps what the compressed runs of another tool's files hold, for as long as a Foreign reads them.
//
// Small runs stay in memory. Large runs, and those that several tensors share, go to a nameless
// file in the temporary folder, so that memory does not grow with a tensor.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "shardkeep/storage/foreign/compression.h"

namespace shardkeep {

// Thread-safe.
class UnpackedRuns {
 public:
  // `number` tells `file` from the others. A run that is `shared` is kept to the end, and so is
  // unpacked once. Of the others, the last few are kept. DataLoss if the run's CRC does not match.
  absl::StatusOr<std::shared_ptr<ReadFile>> Get(int number, ReadFile& file, const Packed& run,
                                                bool shared);

 private:
  class Scratch;
  class ScratchRun;
  // A file's number, and the start of the run in it.
  using Place = std::pair<int, int64_t>;

  absl::StatusOr<std::shared_ptr<ReadFile>> UnpackRun(ReadFile& file, const Packed& run,
                                                      bool shared);

  std::mutex mutex_;
  std::shared_ptr<Scratch> scratch_;
  std::map<Place, std::shared_ptr<ReadFile>> kept_;
  // Those that may go, the latest first.
  std::list<Place> recent_;
  int64_t recent_bytes_ = 0;
};

}  // namespace shardkeep

// Caches the decompressed contents of the compressed runs (byte ranges) of a foreign checkpoint's
// files. Each ForeignReader owns one cache.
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

// The cache of decompressed runs. Thread-safe.
class DecompressionCache {
 public:
  // Returns a file with the decompressed contents of `run`. `number` identifies `file` among the
  // checkpoint's files. A `shared` run is kept as long as the cache, and so is decompressed only
  // once. Of the other runs, the last few are kept. Returns DataLoss if the run's CRC does not
  // match.
  absl::StatusOr<std::shared_ptr<ReadFile>> Get(int number, ReadFile& file, const Packed& run,
                                                bool shared);

 private:
  class Scratch;
  class ScratchRun;
  // The key of a run: its file's number, and its offset in that file.
  using Place = std::pair<int, int64_t>;

  absl::StatusOr<std::shared_ptr<ReadFile>> UnpackRun(ReadFile& file, const Packed& run,
                                                      bool shared);

  std::mutex mutex_;
  std::shared_ptr<Scratch> scratch_;
  std::map<Place, std::shared_ptr<ReadFile>> kept_;
  // The runs that may be evicted, which are those that are not shared, the latest first.
  std::list<Place> recent_;
  int64_t recent_bytes_ = 0;
};

}  // namespace shardkeep

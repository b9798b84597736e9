// Checks the CRCs of torch.save's storages from the bytes that a job has read.
//
// One CRC covers a whole storage, of which each thread and each rank reads some runs. The reader
// notes the CRC of each run. At the end those are combined: first on each rank, and then what is
// left on rank 0. A storage of which the job has not read every byte goes unchecked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

class CheckpointReader;

// Thread-safe.
class CrcLedger {
 public:
  struct Storage {
    int file = 0;
    Range bytes;
    uint32_t crc = 0;
    // A catalog entry that lies in it, for an error to name.
    int entry = 0;
  };

  void Expect(const Storage& storage);
  // `data` was read from `offset`, and lies within one storage. It is ignored if none is expected.
  void Note(int file, int64_t offset, std::span<const std::byte> data);
  // For bytes that are read in another order, and so must be read again if they are to be checked.
  void NoteUse(const Storage& storage, Range bytes);

  // Checks the storages that this rank has read whole, and returns the other runs, for Settle.
  absl::StatusOr<std::string> SettleOwn(CheckpointReader& checkpoint);
  // Takes what SettleOwn has returned on each rank. It reads what it cannot work out.
  static absl::Status Settle(CheckpointReader& checkpoint,
                             const std::vector<std::string>& of_ranks);

 private:
  struct Run {
    Storage storage;
    Range bytes;
    // Negative if it is not known.
    int64_t crc = -1;
  };
  using Runs = std::vector<Run>;

  // Sorts the runs, joins those that continue each other, and returns those of each storage.
  static std::vector<Runs> Join(Runs runs);
  static absl::Status Check(CheckpointReader& checkpoint, const Runs& runs);

  std::mutex mutex_;
  // By file and end.
  std::map<std::pair<int, int64_t>, Storage> expected_;
  Runs runs_;
};

}  // namespace shardkeep

// Checks the CRCs of torch.save's storages from the bytes that a job has read. A storage is the
// buffer behind one or more tensors, and one CRC covers all of it, while each thread and each rank
// reads only some runs of its bytes.
//
// ForeignReader says which storages to expect, and dcp/pipeline/reader.cc notes the CRC of each
// run. At the end of a load, dcp/load/source/open_checkpoints.cc has those combined: first on each
// rank, and then what is left on rank 0. A storage of which the job has not read every byte goes
// unchecked.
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

// The CRCs of the runs that one rank has read from one checkpoint. Thread-safe.
class CrcLedger {
 public:
  // Where a storage lies, and the CRC that its file records for it.
  struct Storage {
    int file = 0;
    Range bytes;
    uint32_t crc = 0;
    // A catalog entry that lies in the storage, for an error to name.
    int entry = 0;
  };

  // Registers a storage, so that Note keeps track of reads from it.
  void Expect(const Storage& storage);
  // Notes the CRC of `data`, which was read from `offset` of `file`. Does nothing unless the bytes
  // lie within one expected storage.
  void Note(int file, int64_t offset, std::span<const std::byte> data);
  // Notes that the job uses `bytes` of a storage, without giving their CRC. For bytes that are read
  // through the derived file, perhaps in another order, and which the check must read again.
  void NoteUse(const Storage& storage, Range bytes);

  // Checks the storages that this rank has read whole. Returns the runs of the other storages, as a
  // serialized CrcRuns message for Settle, or DataLoss if a CRC does not match.
  absl::StatusOr<std::string> SettleOwn(CheckpointReader& checkpoint);
  // Checks the storages that the ranks have read whole between them. `of_ranks` has the result of
  // SettleOwn on each rank. Reads again the bytes whose CRC it cannot work out.
  static absl::Status Settle(CheckpointReader& checkpoint,
                             const std::vector<std::string>& of_ranks);

 private:
  struct Run {
    Storage storage;
    Range bytes;
    // The CRC of `bytes`, or a negative number if it is not known.
    int64_t crc = -1;
  };
  using Runs = std::vector<Run>;

  // Sorts the runs, joins those that continue each other, and returns them grouped by storage.
  static std::vector<Runs> Join(Runs runs);
  // Checks the CRC of one storage, if `runs` cover all of it.
  static absl::Status Check(CheckpointReader& checkpoint, const Runs& runs);

  std::mutex mutex_;
  // The expected storages, by their file and the offset at which they end.
  std::map<std::pair<int, int64_t>, Storage> expected_;
  Runs runs_;
};

}  // namespace shardkeep

// One rank's part of an incremental save: which files it takes over from an earlier checkpoint, and
// how it lays out the rest. PlannedSave makes an Increment once the destination is open.
//
// Records that are likely to stay as they are go into files of their own, with their hashes. A
// later save takes such a file over if nearly all of its records still have those hashes. The few
// that do not are written again, into a file that readers look in first.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/save/commit_rounds.h"
#include "shardkeep/dcp/save/save_history.h"

namespace shardkeep {

class Increment {
 public:
  struct Context {
    const CapturedState::Output& output;
    // Gives the bytes of the output's records.
    const RecordSource& source;
    SaveHistory& history;
    CommitRounds& commit;
    Workers& workers;
    int rank = 0;
    int64_t max_file_size = 0;
    // The checksum of the save's serialized catalog.
    uint64_t catalog_checksum = 0;
  };

  // Puts the files that can be reused into the save's folder, and tells `context.commit` of them. A
  // file that cannot be shared, or is found damaged, is no error: its records are written. Returns
  // null if the rank is best off writing all records as it would in a full save. Not collective.
  static absl::StatusOr<std::unique_ptr<Increment>> Make(const Context& context);

  // The files to write, and the source of their records.
  std::span<FilePlan> files() { return files_; }
  const RecordSource& source() const { return source_; }
  // Returns the record of the output that a record of files() stands for.
  const Record& OriginalOf(const Record& record) const {
    return *originals_[&record - records_.data()];
  }

 private:
  Increment() = default;

  void ReadFrom(RecordSource source);

  std::vector<Record> records_;
  std::vector<const Record*> originals_;
  std::vector<FilePlan> files_;
  RecordSource source_;
};

}  // namespace shardkeep

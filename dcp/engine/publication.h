// The ranks' side of the commit protocol in storage/commit.h, shared by Save and Convert.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/pipeline/writer.h"

namespace shardkeep {

// Every function is collective.
class Publication {
 public:
  // Checks the destination, and names the save.
  static absl::StatusOr<Publication> Begin(Operation& operation, Location folder, bool overwrite);

  uint64_t save_id() const { return save_id_; }

  // Writes this rank's files and commits. This is the last round of the operation. Adds this rank's
  // bytes and any warnings to `report`. A failure before the commit removes the files.
  absl::Status Finish(const std::string& catalog, std::span<FilePlan> files, const Source& source,
                      SaveReport& report);

 private:
  Publication(Operation& operation, Location folder, IfExists if_exists, uint64_t save_id)
      : operation_(operation),
        folder_(std::move(folder)),
        if_exists_(if_exists),
        save_id_(save_id) {}

  absl::Status Write(std::span<FilePlan> files, const Source& source, Index& index);

  Operation& operation_;
  Location folder_;
  IfExists if_exists_;
  uint64_t save_id_;
  std::vector<ShardFile> created_;
};

// Validates a location, and gives the spelling by which the ranks compare it.
absl::StatusOr<std::string> Spelling(const Location& location);

}  // namespace shardkeep

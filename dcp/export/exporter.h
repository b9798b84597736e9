// Writing a selection, whether its origin is files or the ranks' memory.
#pragma once

#include <vector>

#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/dcp/pipeline/float_caster.h"
#include "shardkeep/dcp/pipeline/timeline.h"
#include "shardkeep/dcp/pipeline/writer.h"

namespace shardkeep {

// How the data of an origin gets to the ranks that write it.
class Feed {
 public:
  virtual ~Feed() = default;

  // Collective. Fills requests for plain values.
  virtual absl::Status Fetch(std::vector<ReadRequest>& requests) = 0;
  // Fills requests for some of a file, or notes them for Drive to fill.
  virtual absl::Status Fill(std::vector<ReadRequest> requests) = 0;
  // Collective. Does all of the writer's tasks.
  virtual absl::Status Drive(FileWriter& writer) = 0;

  const FloatCaster& caster() const { return caster_; }

 private:
  FloatCaster caster_;
};

// Collective, and the end of the operation. Only a checkpoint can be written in our own format.
absl::StatusOr<SaveReport> WriteExport(Operation& operation, const LoadSource& source, Feed& feed,
                                       const Location& destination, const ExportRules& rules,
                                       Timeline& timeline);

}  // namespace shardkeep

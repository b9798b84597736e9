// Writes an export or a conversion, whether the source is a checkpoint's files or the ranks'
// memory. Export in export.cc and Convert in convert.cc each call WriteExport with a Feed of their
// own.
#pragma once

#include <vector>

#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/dcp/pipeline/float_caster.h"
#include "shardkeep/dcp/pipeline/timeline.h"
#include "shardkeep/dcp/pipeline/writer.h"

namespace shardkeep {

// Brings the source's data to the ranks that write it.
class Feed {
 public:
  virtual ~Feed() = default;

  // Collective. Fills `requests` before returning. WriteExport fetches plain values this way.
  virtual absl::Status Fetch(std::vector<ReadRequest>& requests) = 0;
  // Fills the requests for a part of an output file, or keeps them for Drive to fill. The
  // FileWriter calls Fill while Drive runs.
  virtual absl::Status Fill(std::vector<ReadRequest> requests) = 0;
  // Collective. Runs all the tasks of `writer`.
  virtual absl::Status Drive(FileWriter& writer) = 0;

  // Returns the caster that converts tensors to the exported dtype.
  const FloatCaster& caster() const { return caster_; }

 private:
  FloatCaster caster_;
};

// Collective. Selects from `source` by `rules`, writes the files, and commits them at
// `destination`. Must be the last step of `operation`. The native format can be written only if
// `source` is a checkpoint that this rank can read.
absl::StatusOr<SaveReport> WriteExport(Operation& operation, const LoadSource& source, Feed& feed,
                                       const Location& destination, const ExportRules& rules,
                                       Timeline& timeline);

}  // namespace shardkeep

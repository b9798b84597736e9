#include "shardkeep/dcp/tools/file_check.h"

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/reader.h"

namespace shardkeep {

absl::Status CheckFile(CheckpointReader& checkpoint, int file, Workers& workers, int share,
                       int shares) {
  SK_ASSIGN_OR_RETURN(const std::vector<Record> records, checkpoint.Audit(file));
  const int64_t size = checkpoint.summary().files[file].data_size;
  // The records are requested only so that an error can name their keys.
  std::vector<ReadRequest> requests = {ReadRequest::Raw(-1, {file, 0, size}, nullptr)};
  for (const Record& record : records) {
    requests.push_back(ReadRequest::Raw(record.entry, {file, record.offset, record.size}, nullptr));
  }
  SK_ASSIGN_OR_RETURN(ReadPlan plan, PlanReads(checkpoint, requests));
  const Range mine = Chunk(std::ssize(plan.tasks), shares, share);
  plan.tasks = std::vector(plan.tasks.begin() + mine.start, plan.tasks.begin() + mine.stop);
  return ReadInParallel(checkpoint, plan, workers);
}

}  // namespace shardkeep

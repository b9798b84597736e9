#include "shardkeep/dcp/load/load_mode.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/reader_choice.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

constexpr int64_t kSampledReads = 32;

// Estimates how many bytes of `reads` are not in the page cache, from a sample of tasks that are
// spread evenly over the plan.
absl::StatusOr<int64_t> UncachedBytes(CheckpointReader& checkpoint, const ReadPlan& reads) {
  const int64_t samples = std::min(kSampledReads, std::ssize(reads.tasks));
  double sampled = 0;
  double uncached = 0;
  for (int64_t i = 0; i < samples; ++i) {
    const ReadTask& task = reads.tasks[i * reads.tasks.size() / samples];
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> file, checkpoint.Handle(task.file));
    const auto size = static_cast<double>(task.bytes.size());
    sampled += size;
    if (!file->IsCached(task.bytes.start, task.bytes.size())) uncached += size;
  }
  return samples == 0 ? 0
                      : static_cast<int64_t>(uncached / sampled * static_cast<double>(reads.bytes));
}

}  // namespace

std::string ToString(LoadMode mode) {
  switch (mode) {
    case LoadMode::kAuto:
      return "auto";
    case LoadMode::kDirect:
      return "direct";
    case LoadMode::kExchange:
      return "exchange";
    case LoadMode::kRank0:
      return "rank0";
  }
  return absl::StrCat(static_cast<int>(mode));
}

std::optional<LoadMode> LoadModeNamed(std::string_view name) {
  for (const LoadMode mode :
       {LoadMode::kAuto, LoadMode::kDirect, LoadMode::kExchange, LoadMode::kRank0}) {
    if (ToString(mode) == name) return mode;
  }
  return std::nullopt;
}

absl::StatusOr<LoadMode> ChooseMode(Operation& operation, Loader& loader,
                                    CheckpointReader& checkpoint, const ReadPlan& reads) {
  SK_ASSIGN_OR_RETURN(const int64_t uncached,
                      operation.WorkWithResult([&] { return UncachedBytes(checkpoint, reads); }));
  // The catalog lacks the sizes of per-rank values, so each rank adds up its own.
  int64_t own = 0;
  for (const ReadRequest& request : loader.requests()) {
    if (request.part > 0) own += request.extent.size;
  }
  proto::ReadCost cost;
  cost.set_uncached_bytes(uncached);
  cost.set_per_rank_bytes(own);
  const auto decide = [&](const std::vector<proto::ReadCost>& costs) {
    int64_t all_uncached = 0;
    int64_t distinct = loader.distinct_bytes();
    for (const proto::ReadCost& of_rank : costs) {
      all_uncached += of_rank.uncached_bytes();
      distinct += of_rank.per_rank_bytes();
    }
    return int64_t{ExchangePays(all_uncached, distinct)};
  };
  SK_ASSIGN_OR_RETURN(const int64_t pays, operation.Round<int64_t>(cost, decide));
  return pays != 0 ? LoadMode::kExchange : LoadMode::kDirect;
}

}  // namespace shardkeep

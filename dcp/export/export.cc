#include "shardkeep/dcp/export.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/exchange/exchange.h"
#include "shardkeep/dcp/export/exporter.h"
#include "shardkeep/dcp/load/source/live_state.h"

namespace shardkeep {
namespace {

// The most buffers that a rank fills in one exchange: enough that the exchange's rounds cost
// little.
constexpr int64_t kLargestWave = 16;

// The Feed of an export from live state. The ranks go in waves: in each wave a rank gets the next
// few buffers of its files in an exchange, and then writes them.
class LiveFeed final : public Feed {
 public:
  LiveFeed(Operation& operation, LiveState& state) : operation_(operation), state_(state) {}

  absl::Status Fetch(std::vector<ReadRequest>& requests) override {
    return Exchange(operation_, state_, requests, &caster(), [] {});
  }

  absl::Status Fill(std::vector<ReadRequest> requests) override {
    std::ranges::move(requests, std::back_inserter(wanted_));
    return absl::OkStatus();
  }

  absl::Status Drive(FileWriter& writer) override {
    const int64_t most =
        std::clamp<int64_t>(operation_.options().memory / (2 * kBufferSize), 1, kLargestWave);
    const auto buffers = std::make_shared<std::vector<Buffer>>(std::min(most, writer.tasks()));
    operation_.workers().SetAside(std::ssize(*buffers) * kBufferSize);
    const absl::Cleanup retain = [&] { operation_.RetainIfAbandoned(buffers); };
    SK_ASSIGN_OR_RETURN(const auto waves, operation_.Greatest({CeilDiv(writer.tasks(), most)}));
    for (int64_t first = 0; first < waves.at(0) * most; first += most) {
      wanted_.clear();
      std::vector<int64_t> tasks;
      for (int64_t task = first; task < std::min(first + most, writer.tasks()); ++task) {
        SK_RETURN_IF_ERROR(writer.Stage(task, (*buffers)[task - first]));
        tasks.push_back(task);
      }
      SK_RETURN_IF_ERROR(Fetch(wanted_));
      SK_RETURN_IF_ERROR(operation_.Work([&] { return writer.Write(tasks); }));
    }
    return absl::OkStatus();
  }

 private:
  Operation& operation_;
  LiveState& state_;
  std::vector<ReadRequest> wanted_;
};

}  // namespace

absl::StatusOr<SaveReport> Export(const State& state, const Location& destination,
                                  const ExportOptions& options) {
  Timeline timeline("plan");
  const auto body = [&](Operation& operation) -> absl::StatusOr<SaveReport> {
    SK_ASSIGN_OR_RETURN(ExportRules rules,
                        ExportRules::Of(options, destination, Format::kHuggingFace));
    if (rules.format == Format::kNative || options.world_size) {
      return absl::InvalidArgumentError(
          "Export writes other tools' formats, from the ranks that it has. Use Save or Convert");
    }
    const ReplicaRules replicas{options.replica_check, options.fail_on_differing};
    std::ranges::move(replicas.Terms(), std::back_inserter(rules.terms));
    SK_RETURN_IF_ERROR(operation.Agree("Export", rules.terms));
    SK_ASSIGN_OR_RETURN(const auto live, LiveState::OfRanks(operation, state, replicas));
    LiveFeed feed(operation, *live);
    return WriteExport(operation, live->source(), feed, destination, rules, timeline);
  };
  SK_ASSIGN_OR_RETURN(SaveReport report,
                      Operation::RunWithResult<SaveReport>(options.comm, options.run, body));
  timeline.Finish(report.timing);
  return report;
}

}  // namespace shardkeep

#include "shardkeep/dcp/engine/load_mode.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/planner/reader_choice.h"
#include "shardkeep/planner/status.h"

namespace shardkeep {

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

absl::StatusOr<LoadMode> ChooseMode(Operation& operation, Loader& loader, const ReadPlan& reads) {
  if (operation.size() == 1) return LoadMode::kDirect;
  // The catalog does not have the sizes of per-rank values.
  int64_t own = 0;
  for (const ReadRequest& request : loader.requests()) {
    if (request.part > 0) own += request.extent.size;
  }
  const auto decide = [&](const std::vector<std::string>& payloads) -> absl::StatusOr<std::string> {
    Demand demand{.distinct = loader.distinct_bytes()};
    std::set<int64_t> machines;
    for (const std::string& payload : payloads) {
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> numbers, UnpackNumbers(payload));
      demand.direct += numbers.at(0);
      demand.distinct += numbers.at(1);
      machines.insert(numbers.at(2));
    }
    demand.machines = static_cast<int>(machines.size());
    return ToString(ExchangePays(demand) ? LoadMode::kExchange : LoadMode::kDirect);
  };
  SK_ASSIGN_OR_RETURN(
      const std::string answer,
      operation.Round(PackNumbers({reads.bytes, own, operation.session().machine}), decide));
  return answer == ToString(LoadMode::kExchange) ? LoadMode::kExchange : LoadMode::kDirect;
}

}  // namespace shardkeep

#include "shardkeep/dcp/tier/nodes.h"

#include <algorithm>
#include <map>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/random_id.h"

namespace shardkeep {

absl::StatusOr<std::string> FirstProblem(Operation& operation, const absl::Status& own) {
  const auto first = [](const std::vector<std::string>& problems) {
    const auto found = std::ranges::find_if_not(problems, &std::string::empty);
    return found == problems.end() ? std::string() : *found;
  };
  return operation.MergingRound<std::string>(
      own.ok() ? std::string() : absl::StrCat("on rank ", operation.rank(), ", ", own.message()),
      first, [](const std::string& problem) { return problem; });
}

Nodes::Nodes(const std::vector<int64_t>& key_of) {
  std::map<int64_t, int> node_with;
  for (int rank = 0; const int64_t key : key_of) {
    const auto [found, is_new] = node_with.try_emplace(key, count());
    if (is_new) members_.emplace_back();
    members_[found->second].push_back(rank++);
    node_of_.push_back(found->second);
  }
}

absl::StatusOr<Nodes> Nodes::Find(Operation& operation, const TierFolder& folder) {
  SK_ASSIGN_OR_RETURN(const std::string prefix, operation.Announce<std::string>([] {
    return absl::StrCat("probe-", IdText(RandomId()), "-");
  }));
  Store& store = folder.path().store();
  const std::string probe = (folder.path() / absl::StrCat(prefix, operation.rank())).path();
  absl::Status own;
  SK_RETURN_IF_ERROR(operation.Work([&] {
    own = folder.Make();
    if (own.ok()) own = store.Touch(probe);
    return absl::OkStatus();
  }));
  const absl::Cleanup tidy = [&] {
    if (own.ok()) store.Remove(probe).IgnoreError();
  };
  SK_ASSIGN_OR_RETURN(std::string problem, FirstProblem(operation, own));

  using Names = std::vector<std::string>;
  int64_t lowest = operation.rank();
  for (const std::string& name :
       own.ok() ? store.List(folder.path().path()).value_or(Names()) : Names()) {
    int64_t rank = 0;
    if (name.starts_with(prefix) && absl::SimpleAtoi(name.substr(prefix.size()), &rank))
      lowest = std::min(lowest, rank);
  }
  using Numbers = std::vector<int64_t>;
  SK_ASSIGN_OR_RETURN(const Numbers keys,
                      operation.Round<Numbers>(lowest, [](const Numbers& all) { return all; }));
  Nodes nodes(keys);
  nodes.problem_ = std::move(problem);
  return nodes;
}

// The rank at place p of a node sends to the rank at place p of the other node, modulo its size.
MirrorRoutes Nodes::RoutesOf(int rank, int mirrors) const {
  const auto size_of = [](const std::vector<int>& node) { return static_cast<int>(node.size()); };
  const auto [smallest, largest] = std::ranges::minmax(members_, {}, size_of);
  const auto lanes_of_mirror = static_cast<int>(CeilDiv(size_of(largest), size_of(smallest)));
  const std::vector<int>& own = Beside(rank);
  const auto place = static_cast<int>(std::ranges::find(own, rank) - own.begin());
  MirrorRoutes routes{.lanes = mirrors * lanes_of_mirror};
  for (int distance = 1; distance <= mirrors; ++distance) {
    const int first_lane = (distance - 1) * lanes_of_mirror;
    const std::vector<int>& next = members_[(node_of_[rank] + distance) % count()];
    routes.outgoing.push_back({next[place % size_of(next)], first_lane + place / size_of(next)});
    const std::vector<int>& before = members_[(node_of_[rank] + count() - distance) % count()];
    for (int from = place; from < size_of(before); from += size_of(own)) {
      routes.incoming.push_back({before[from], first_lane + from / size_of(own)});
    }
  }
  return routes;
}

}  // namespace shardkeep

#include "shardkeep/dcp/save/save_plan.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// The rounds of one call of AgreeOnPlan.
class Negotiation {
 public:
  Negotiation(Operation& operation, const ReplicaRules& rules, std::shared_ptr<SavePlan>& plan)
      : operation_(operation), rules_(rules), plan_(plan) {}

  absl::Status Run(const CapturedState& captured) {
    specs_ = captured.Specs();
    SK_RETURN_IF_ERROR(FindPlan(DescribeLeaves(specs_, captured.Notes())));
    if (!plan_->contested.empty()) SK_RETURN_IF_ERROR(CompareReplicas(captured));
    if (plan_->id == 0) plan_->id = operation_.session().operations;
    return absl::OkStatus();
  }

 private:
  // Keeps the cached plan if every rank can use it. Otherwise makes a new plan, which assumes that
  // no copies differ.
  absl::Status FindPlan(Description description) {
    const bool usable = plan_ != nullptr && plan_->id != 0 &&
                        plan_->description.common == description.common &&
                        plan_->description.particulars == description.particulars;
    // The ranks' ids are equal if the greatest is also the least, which the greatest `-id` gives.
    const int64_t id = usable ? static_cast<int64_t>(plan_->id) : 0;
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> greatest, operation_.Greatest({id, -id}));
    if (usable && greatest.at(0) == -greatest.at(1)) return absl::OkStatus();

    plan_ = std::make_shared<SavePlan>();
    plan_->description = std::move(description);
    std::vector<std::string> particulars;
    SK_RETURN_IF_ERROR(operation_.Report(plan_->description.particulars, [&](const auto& all) {
      particulars = all;
      return absl::OkStatus();
    }));
    const auto merge = [&](const Grouped<std::string>& common) -> absl::StatusOr<proto::NewPlan> {
      SK_ASSIGN_OR_RETURN(plan_->survey, Survey::Merge(common, particulars));
      proto::NewPlan answer;
      answer.set_catalog(EncodeCatalog(ChooseWriters(plan_->survey, {})));
      for (int e = 0; e < std::ssize(plan_->survey.items); ++e) {
        if (plan_->survey.contested(e)) answer.add_contested(e);
      }
      return answer;
    };
    SK_ASSIGN_OR_RETURN(proto::NewPlan answer,
                        operation_.DistinctRound<proto::NewPlan>(plan_->description.common, merge));
    plan_->contested.assign(answer.contested().begin(), answer.contested().end());
    return Adopt(std::move(*answer.mutable_catalog()));
  }

  absl::Status Adopt(std::string catalog) {
    plan_->id = 0;
    return operation_.Work(
        [&] { return plan_->Adopt(std::move(catalog), specs_, operation_.rank()); });
  }

  // Returns the hashes of this rank's copies of the entries that several ranks hold.
  absl::StatusOr<proto::Fingerprints> HashContested(const CapturedState& captured) {
    std::vector<int64_t> held = plan_->contested;
    std::erase_if(held, [&](int64_t entry) { return plan_->leaf_of_entry[entry] < 0; });
    std::vector<Fingerprints::mapped_type> prints(held.size());
    SK_RETURN_IF_ERROR(operation_.Work([&] {
      return operation_.workers().ForEach(
          std::ssize(held), captured.device() == nullptr ? 0 : 2, [&](int64_t i) -> absl::Status {
            SK_ASSIGN_OR_RETURN(prints[i],
                                captured.Fingerprint(plan_->leaf_of_entry[held[i]], rules_.check));
            return absl::OkStatus();
          });
    }));
    proto::Fingerprints message;
    for (size_t i = 0; i < held.size(); ++i) {
      for (const uint64_t hash : prints[i]) {
        message.add_entries(static_cast<int>(held[i]));
        message.add_hashes(hash);
      }
    }
    return message;
  }

  // Compares the ranks' copies of the entries that several ranks hold. Replaces the catalog if the
  // entries that differ are not those that the plan expects.
  absl::Status CompareReplicas(const CapturedState& captured) {
    const auto compare =
        [&](const Grouped<proto::Fingerprints>& all) -> absl::StatusOr<std::string> {
      Grouped<Fingerprints> prints{.group_of = all.group_of};
      for (const proto::Fingerprints& rows : all.distinct) {
        Fingerprints& of_rank = prints.distinct.emplace_back();
        for (int i = 0; i < rows.entries_size(); ++i)
          of_rank[rows.entries(i)].push_back(rows.hashes(i));
      }
      SK_ASSIGN_OR_RETURN(const std::vector<Differing> differing,
                          plan_->survey.FindDiffering(prints));
      if (rules_.fail_on_differing && !differing.empty()) {
        return absl::InvalidArgumentError(plan_->DescribeDiffering(differing));
      }
      if (differing == plan_->differing) return "";
      return EncodeCatalog(ChooseWriters(plan_->survey, differing));
    };
    SK_ASSIGN_OR_RETURN(const proto::Fingerprints own, HashContested(captured));
    SK_ASSIGN_OR_RETURN(std::string catalog, operation_.DistinctRound<std::string>(own, compare));
    return catalog.empty() ? absl::OkStatus() : Adopt(std::move(catalog));
  }

  Operation& operation_;
  const ReplicaRules& rules_;
  std::shared_ptr<SavePlan>& plan_;
  std::vector<LeafSpec> specs_;
};

}  // namespace

NamedValues ReplicaRules::Terms() const {
  return {{"`replica_check`", absl::StrCat(static_cast<int>(check))},
          {"`fail_on_differing`", absl::StrCat(fail_on_differing)}};
}

absl::Status AgreeOnPlan(Operation& operation, const CapturedState& captured,
                         const ReplicaRules& rules, std::shared_ptr<SavePlan>& plan) {
  return Negotiation(operation, rules, plan).Run(captured);
}

std::string SavePlan::DescribeDiffering(const std::vector<Differing>& entries) const {
  std::vector<std::string> keys;
  keys.reserve(entries.size());
  for (const Differing& one : entries) keys.push_back(Quoted(catalog.entries[one.entry].path));
  return absl::StrCat(
      "the ranks hold different contents under ", ListSome(keys),
      ". Describe shards with Sharded or a DTensor, and wrap each rank's own state in PerRank");
}

absl::Status SavePlan::Adopt(std::string encoded_catalog, const std::vector<LeafSpec>& leaves,
                             int rank) {
  encoded = std::move(encoded_catalog);
  SK_ASSIGN_OR_RETURN(catalog, DecodeCatalog(encoded));
  PathTree mine;
  for (int i = 0; i < std::ssize(leaves); ++i) mine[mine.Insert(leaves[i].path)].leaf = i;
  leaf_of_entry.clear();
  differing.clear();
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    const Entry& entry = catalog.entries[e];
    const int node = mine.Find(entry.path);
    leaf_of_entry.push_back(node == PathTree::kNone ? -1 : mine[node].leaf);
    if (entry.differs() && entry.tied_to < 0) differing.push_back({e, entry.interchangeable});
  }
  writes = WritesOf(catalog, rank);
  return absl::OkStatus();
}

}  // namespace shardkeep

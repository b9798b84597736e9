#include "shardkeep/dcp/save/save_plan.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/state/fingerprints.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// The rounds of one call of AgreeOnPlan.
class Negotiation {
 public:
  Negotiation(Operation& operation, const CapturedState& captured, const ReplicaRules& rules,
              std::shared_ptr<SavePlan>& plan)
      : operation_(operation), captured_(captured), rules_(rules), plan_(plan) {}

  absl::Status Run() {
    SK_RETURN_IF_ERROR(FindPlan(captured_.Describe()));
    if (!plan_->contested.empty()) SK_RETURN_IF_ERROR(CompareReplicas());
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
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> greatest,
                        operation_.Greatest({id, -id, captured_.device() != nullptr ? 1 : 0}));
    with_gpus_ = greatest.at(2) != 0;
    if (usable && greatest.at(0) == -greatest.at(1)) return absl::OkStatus();

    plan_ = std::make_shared<SavePlan>();
    plan_->description = std::move(description);
    SavePlan::Overview& overview = plan_->overview;
    const auto keep = [&](Grouped<std::string> particulars) {
      overview.particulars = std::move(particulars);
      return std::string();
    };
    SK_RETURN_IF_ERROR(
        operation_.DistinctRound<std::string>(plan_->description.particulars, keep).status());
    const auto merge = [&](Grouped<std::string> common) -> absl::StatusOr<proto::NewPlan> {
      overview.common = std::move(common);
      proto::NewPlan answer;
      SK_ASSIGN_OR_RETURN(*answer.mutable_catalog(), overview.MakeCatalog({}));
      for (const Contested& one : overview.contested) answer.add_contested(one.entry);
      return answer;
    };
    SK_ASSIGN_OR_RETURN(proto::NewPlan answer,
                        operation_.DistinctRound<proto::NewPlan>(plan_->description.common, merge));
    plan_->contested.assign(answer.contested().begin(), answer.contested().end());
    return Adopt(std::move(*answer.mutable_catalog()));
  }

  absl::Status Adopt(std::string catalog) {
    plan_->id = 0;
    plan_->encoded = std::move(catalog);
    plan_->catalog.reset();
    return operation_.Work(
        [&] { return plan_->Adopt(plan_->encoded, captured_.leaves(), operation_.rank()); });
  }

  // Returns the hashes of this rank's copies of the entries that several ranks hold.
  absl::StatusOr<proto::Fingerprints> HashContested() {
    std::vector<int64_t> held = plan_->contested;
    std::erase_if(held, [&](int64_t entry) { return plan_->leaf_of_entry[entry] < 0; });
    std::vector<int> leaves;
    leaves.reserve(held.size());
    for (const int64_t entry : held) leaves.push_back(plan_->leaf_of_entry[entry]);
    SK_ASSIGN_OR_RETURN(const auto prints, operation_.WorkWithResult([&] {
      return FingerprintsOf(captured_, leaves, rules_.check, with_gpus_, operation_.workers());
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
  absl::Status CompareReplicas() {
    const auto compare =
        [&](const Grouped<proto::Fingerprints>& all) -> absl::StatusOr<std::string> {
      Grouped<Fingerprints> prints{.group_of = all.group_of};
      for (const proto::Fingerprints& rows : all.distinct) {
        Fingerprints& of_rank = prints.distinct.emplace_back();
        for (int i = 0; i < rows.entries_size(); ++i)
          of_rank[rows.entries(i)].push_back(rows.hashes(i));
      }
      const std::vector<Contested>& contested = plan_->overview.contested;
      SK_ASSIGN_OR_RETURN(const std::vector<Differing> differing, FindDiffering(contested, prints));
      if (rules_.fail_on_differing && !differing.empty()) {
        std::vector<Path> paths;
        paths.reserve(differing.size());
        for (const Differing& one : differing) {
          paths.push_back(
              std::ranges::lower_bound(contested, one.entry, {}, &Contested::entry)->path);
        }
        return absl::InvalidArgumentError(DescribeDiffering(paths));
      }
      if (differing == plan_->differing) return "";
      return plan_->overview.MakeCatalog(differing);
    };
    SK_ASSIGN_OR_RETURN(const proto::Fingerprints own, HashContested());
    SK_ASSIGN_OR_RETURN(std::string catalog, operation_.DistinctRound<std::string>(own, compare));
    return catalog.empty() ? absl::OkStatus() : Adopt(std::move(catalog));
  }

  Operation& operation_;
  const CapturedState& captured_;
  const ReplicaRules& rules_;
  std::shared_ptr<SavePlan>& plan_;
  // Whether any rank has a tensor on a GPU.
  bool with_gpus_ = false;
};

}  // namespace

NamedValues ReplicaRules::Terms() const {
  return {{"`replica_check`", absl::StrCat(static_cast<int>(check))},
          {"`fail_on_differing`", absl::StrCat(fail_on_differing)}};
}

absl::Status AgreeOnPlan(Operation& operation, const CapturedState& captured,
                         const ReplicaRules& rules, std::shared_ptr<SavePlan>& plan) {
  return Negotiation(operation, captured, rules, plan).Run();
}

std::string DescribeDiffering(const std::vector<Path>& paths) {
  std::vector<std::string> keys;
  keys.reserve(paths.size());
  for (const Path& path : paths) keys.push_back(Quoted(path));
  return absl::StrCat(
      "the ranks hold different contents under ", ListSome(keys),
      ". Describe shards with Sharded or a DTensor, and wrap each rank's own state in PerRank");
}

absl::StatusOr<std::string> SavePlan::Overview::MakeCatalog(
    const std::vector<Differing>& differing) {
  SK_ASSIGN_OR_RETURN(Survey survey, Survey::Merge(common, particulars));
  contested = survey.FindContested();
  return EncodeCatalog(ChooseWriters(std::move(survey), differing));
}

absl::Status SavePlan::Adopt(std::string_view bytes, const std::vector<Leaf>& leaves, int rank) {
  PathTree mine;
  mine.Reserve(leaves.size());
  for (int i = 0; i < std::ssize(leaves); ++i) mine[mine.Insert(leaves[i].path)].leaf = i;
  leaf_of_entry.clear();
  differing.clear();
  differing_paths.clear();
  writes.clear();
  checksum = Checksum(bytes);
  const auto take = [&](int e, Entry entry) {
    const int node = mine.Find(entry.path);
    leaf_of_entry.push_back(node == PathTree::kNone ? -1 : mine[node].leaf);
    if (leaf_of_entry.back() >= 0) AddWrites(entry, e, rank, writes);
    if (entry.tied_to < 0 && entry.differs()) differing.push_back({e, entry.interchangeable});
    if (std::ranges::binary_search(differing, entry.tied_to < 0 ? e : entry.tied_to, {},
                                   &Differing::entry)) {
      differing_paths.push_back(std::move(entry.path));
    }
    return absl::OkStatus();
  };
  return ScanCatalog(bytes, take).status();
}

}  // namespace shardkeep

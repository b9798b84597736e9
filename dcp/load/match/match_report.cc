#include "shardkeep/dcp/load/match/match_report.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/load/match/key_rules.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;
using NameList = google::protobuf::RepeatedPtrField<std::string>;
using MismatchList = google::protobuf::RepeatedPtrField<proto::MatchReport::Mismatch>;

void Put(const Names& names, NameList& out) { out.Add(names.begin(), names.end()); }

void Put(const std::vector<Mismatch>& mismatches, MismatchList& out) {
  for (const auto& [key, saved, wanted] : mismatches) {
    proto::MatchReport::Mismatch& added = *out.Add();
    added.set_key(key);
    added.set_saved(saved);
    added.set_wanted(wanted);
  }
}

void AddNew(const NameList& more, Names& names) {
  if (more.empty()) return;
  absl::flat_hash_set<std::string> known(names.begin(), names.end());
  for (const std::string& name : more) {
    if (known.insert(name).second) names.push_back(name);
  }
}

void AddNew(const MismatchList& more, std::vector<Mismatch>& mismatches) {
  if (more.empty()) return;
  absl::flat_hash_set<std::string> known;
  for (const Mismatch& mismatch : mismatches) known.insert(mismatch.key);
  for (const proto::MatchReport::Mismatch& in : more) {
    if (known.insert(in.key()).second) mismatches.push_back({in.key(), in.saved(), in.wanted()});
  }
}

std::string QuotedList(Names names) {
  for (std::string& name : names) name = Quoted(name);
  return ListSome(names);
}

}  // namespace

void AddBits(const std::string& more, std::string& bytes) {
  bytes.resize(std::max(bytes.size(), more.size()));
  for (size_t i = 0; i < more.size(); ++i) bytes[i] = static_cast<char>(bytes[i] | more[i]);
}

std::string MatchReport::Encode() const {
  proto::MatchReport out;
  out.set_marks(marks);
  out.set_used_rules(used_rules);
  Put(report.missing, *out.mutable_missing());
  Put(report.unexpected, *out.mutable_unexpected());
  Put(intruders, *out.mutable_intruders());
  Put(report.mismatched, *out.mutable_mismatched());
  Put(report.cast, *out.mutable_cast());
  Put(report.resized, *out.mutable_resized());
  Put(report.warnings, *out.mutable_warnings());
  return out.SerializeAsString();
}

absl::Status MatchReport::Merge(std::string_view encoded) {
  proto::MatchReport in;
  SK_RETURN_IF_ERROR(Parse(encoded, "a message between ranks", in));
  AddBits(in.marks(), marks);
  AddBits(in.used_rules(), used_rules);
  AddNew(in.missing(), report.missing);
  AddNew(in.unexpected(), report.unexpected);
  AddNew(in.intruders(), intruders);
  AddNew(in.mismatched(), report.mismatched);
  AddNew(in.cast(), report.cast);
  AddNew(in.resized(), report.resized);
  AddNew(in.warnings(), report.warnings);
  return absl::OkStatus();
}

absl::StatusOr<std::string> MatchReport::Join(const std::vector<std::string>& reports) {
  MatchReport all;
  for (const std::string& encoded : reports) SK_RETURN_IF_ERROR(all.Merge(encoded));
  return all.Encode();
}

void MatchReport::AddUnexpected(const SavedKeys& keys, const std::string& entry_marks,
                                const Path* base) {
  for (int e = 0; e < std::ssize(entry_marks); ++e) {
    if ((entry_marks[e] & kUsed) != 0 || keys.PathOf(e) == nullptr) continue;
    report.unexpected.push_back(Dotted(Under(base, *keys.PathOf(e))));
    if ((entry_marks[e] & kIntrudes) != 0) intruders.push_back(report.unexpected.back());
  }
}

std::vector<Policy> PoliciesOf(const LoadOptions& options) {
  const Policy otherwise = options.strict ? Policy::kError : Policy::kReport;
  return {options.on_missing.value_or(otherwise), options.on_unexpected.value_or(otherwise),
          options.on_mismatch.value_or(otherwise)};
}

absl::Status MatchReport::Enforce(const LoadOptions& options, bool takes_any,
                                  const FormatQuirks& quirks) const {
  const bool is_idle = !takes_any && (!report.missing.empty() || !report.mismatched.empty());
  const std::vector<Policy> policies = is_idle ? PoliciesOf({}) : PoliciesOf(options);
  // With `strict` off, a module's extra state fails no load, even if a policy is set to kError.
  const auto counts = [&](const std::string& key) {
    return is_idle || options.strict || !IsExtraState(key);
  };
  Names lacking;
  Names unwanted;
  Names unfit;
  std::ranges::copy_if(report.missing, std::back_inserter(lacking), counts);
  std::ranges::copy_if(intruders, std::back_inserter(unwanted), counts);
  for (const auto& [key, saved, wanted] : report.mismatched) {
    if (!counts(key)) continue;
    unfit.push_back(absl::StrCat(Quoted(key), " is saved as ", saved, " but wanted as ", wanted));
  }
  Names reasons;
  if (policies[0] == Policy::kError && !lacking.empty()) {
    reasons.push_back("it lacks " + QuotedList(lacking));
    if (intruders.empty() && !report.unexpected.empty()) {
      reasons.back() += " (its unused keys are " + QuotedList(report.unexpected) + ")";
    }
    if (!quirks.left_out.empty()) reasons.push_back(ListSome(quirks.left_out));
  }
  if (policies[1] == Policy::kError && !unwanted.empty()) {
    reasons.push_back("no rank wants " + QuotedList(unwanted));
  }
  if (policies[2] == Policy::kError && !unfit.empty()) reasons.push_back(ListSome(unfit));
  if (reasons.empty()) return absl::OkStatus();
  const std::string all = absl::StrJoin(reasons, "; ");
  if (!is_idle) return absl::FailedPreconditionError(all + ". To load the rest, turn `strict` off");
  return Tagged(
      absl::FailedPreconditionError(
          all + ". No key matches, so nothing would be loaded. Give a `prefix` or a `rename`"),
      kNoMatchTag);
}

}  // namespace shardkeep

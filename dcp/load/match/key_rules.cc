#include "shardkeep/dcp/load/match/key_rules.h"

#include <fnmatch.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/load/match/match_report.h"

namespace shardkeep {

bool Leeway::Allows(const Dims& saved, const Dims& wanted) const {
  const auto common = static_cast<int64_t>(std::min(saved.size(), wanted.size()));
  for (const Dims* shape : {&saved, &wanted}) {
    const auto is_fine = [&](int64_t extent) { return trailing_ones && extent == 1; };
    if (!std::all_of(shape->begin() + common, shape->end(), is_fine)) return false;
  }
  return resize || std::equal(saved.begin(), saved.begin() + common, wanted.begin());
}

bool MatchesPattern(const std::string& name, const std::string& pattern) {
  const std::string below = absl::StrCat(absl::StripSuffix(pattern, "."), ".*");
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch(below.c_str(), name.c_str(), 0) == 0;
}

bool IsExtraState(std::string_view name) {
  return name.ends_with("_extra_state") || name.find("_extra_state.") != std::string_view::npos;
}

bool IsWithin(std::string_view name, std::string_view part) {
  if (part.ends_with('.')) part.remove_suffix(1);
  return name.starts_with(part) && (name.size() == part.size() || name[part.size()] == '.');
}

absl::StatusOr<KeyRules> KeyRules::Of(const LoadOptions& options) {
  KeyRules rules;
  rules.options_ = &options;
  for (const std::string& text : options.parts) rules.rules_.push_back({Kind::kPart, text});
  for (const std::string& text : options.drop) rules.rules_.push_back({Kind::kDrop, text});
  for (const std::string& text : options.resize) rules.rules_.push_back({Kind::kResize, text});
  if (!options.overrides.empty()) {
    rules.overrides_ = std::make_unique<Overrides>(Overrides{options.overrides});
    const absl::Status unfit = absl::InvalidArgumentError("it is no whole tensor or plain value");
    const auto capture = [](const Path& /*path*/, Stateful& object) { return object.Capture(); };
    auto flat = FlatState::Make(rules.overrides_->state, {0, kMaxRanks, Access::kRead, capture});
    SK_RETURN_IF_ERROR(Within("`overrides`", flat.status()));
    rules.overrides_->flat = *std::move(flat);
    for (const Leaf& leaf : rules.overrides_->flat.leaves) {
      if (leaf.sharding != nullptr || leaf.kind == EntryKind::kPerRank) {
        return Within("`overrides`: " + Quoted(leaf.path), unfit);
      }
      rules.override_rules_[Dotted(leaf.path)] = rules.rules_.size();
      rules.rules_.push_back({Kind::kOverride, Dotted(leaf.path), &leaf});
    }
  }
  rules.used_.resize(rules.rules_.size());
  return rules;
}

bool KeyRules::AnyMatches(Kind kind, const std::string& name) {
  bool any = false;
  for (size_t i = 0; i < rules_.size() && rules_[i].kind <= kind; ++i) {
    const std::string& text = rules_[i].text;
    if (rules_[i].kind != kind) continue;
    const bool matches = kind == Kind::kPart ? IsWithin(name, text) : MatchesPattern(name, text);
    if (matches) used_[i] = 1;
    any |= matches;
  }
  return any;
}

bool KeyRules::Skips(const std::string& name) {
  const auto lies_below = [&](const std::string& part) { return IsWithin(part, name); };
  const bool chosen = options_->parts.empty() || AnyMatches(Kind::kPart, name) ||
                      std::ranges::any_of(options_->parts, lies_below);
  return AnyMatches(Kind::kDrop, name) || !chosen;
}

std::function<bool(const Path&)> KeyRules::Skipper(const Path* base) {
  if (options_ == nullptr || (options_->parts.empty() && options_->drop.empty())) return nullptr;
  return [this, base](const Path& path) { return Skips(Dotted(Under(base, path))); };
}

Leeway KeyRules::LeewayFor(const Path* base, const Path& path) {
  if (options_ == nullptr) return {};
  return {options_->ignore_trailing_ones,
          !options_->resize.empty() && AnyMatches(Kind::kResize, Dotted(Under(base, path)))};
}

const Leaf* KeyRules::OverrideFor(const Path* base, const Path& path) {
  if (override_rules_.empty()) return nullptr;
  const auto found = override_rules_.find(Dotted(Under(base, path)));
  if (found == override_rules_.end()) return nullptr;
  used_[found->second] = 1;
  return rules_[found->second].leaf;
}

bool KeyRules::Forgives(const Path* base, const Path& path) const {
  return options_ != nullptr && !options_->strict && IsExtraState(Dotted(Under(base, path)));
}

bool KeyRules::ForgivesMismatch() const {
  return options_ != nullptr && PoliciesOf(*options_)[2] == Policy::kReport;
}

absl::Status KeyRules::CheckUnmatchedRules(const std::string& used,
                                           std::vector<std::string>& warnings) const {
  for (size_t i = 0; i < rules_.size(); ++i) {
    if (used.at(i) != 0) continue;
    const std::string text = Quoted(rules_[i].text);
    switch (rules_[i].kind) {
      case Kind::kPart:
        return absl::InvalidArgumentError("`parts` has " + text +
                                          ", which is neither in the state nor saved");
      case Kind::kOverride:
        return absl::InvalidArgumentError("`overrides` has " + text + ", which no rank loads");
      case Kind::kDrop:
        warnings.push_back("the pattern " + text + " of `drop` matches no key");
        break;
      case Kind::kResize:
        warnings.push_back("the pattern " + text + " of `resize` matches no tensor");
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep

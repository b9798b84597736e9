// The options of a load that apply to single keys: `parts`, `drop`, `overrides` and `resize`. The
// matcher asks KeyRules about each key, and dcp/export/selection.cc uses it for an export's `parts`
// and `drop`.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/state/flat_state.h"

namespace shardkeep {

// A rule is one item of those options. KeyRules records which rules have matched a key, so that a
// mistyped rule does not pass unnoticed. Not thread-safe.
//
// Functions that take `base` and `path` judge the key at `base` followed by `path`. `base` is the
// path of the enclosing PerRank, or null outside one.
class KeyRules {
 public:
  // Makes an empty set of rules.
  KeyRules() = default;
  // Returns the rules of `options`, which must outlive the result. Must run on the caller's thread,
  // because it captures any stateful objects in `options.overrides`.
  static absl::StatusOr<KeyRules> Of(const LoadOptions& options);

  // Returns a function, for FlatState and SavedKeys, that says whether `parts` or `drop` leave a
  // path out. Returns null if neither option is given. The function refers to this object and to
  // `base`.
  std::function<bool(const Path&)> Skipper(const Path* base);
  // Returns how the shape of the tensor at a key may differ from the saved shape.
  Leeway LeewayFor(const Path* base, const Path& path);
  // Returns the leaf that `overrides` gives for a key, or null if it gives none.
  const Leaf* OverrideFor(const Path* base, const Path& path);
  // Returns whether a problem with a key is only reported and never fails the load. That holds for
  // a module's extra state when `strict` is off.
  bool Forgives(const Path* base, const Path& path) const;
  // Returns whether the policy for mismatched keys is Policy::kReport.
  bool ForgivesMismatch() const;
  Padding padding() const { return options_->padding; }

  // Returns a byte for each rule, which is nonzero if the rule has matched a key on this rank.
  const std::string& used() const { return used_; }
  // Deals with the rules that matched no key: returns an error for an item of `parts` or
  // `overrides`, and adds to `warnings` for a pattern of `drop` or `resize`. `used` is the bitwise
  // OR of every rank's used().
  absl::Status CheckUnmatchedRules(const std::string& used,
                                   std::vector<std::string>& warnings) const;

 private:
  enum class Kind : uint8_t { kPart, kDrop, kResize, kOverride };
  struct Rule {
    Kind kind;
    std::string text;
    // The value to load, for a rule of the kind kOverride.
    const Leaf* leaf = nullptr;
  };
  struct Overrides {
    State state;
    FlatState flat;
  };

  bool Skips(const std::string& name);
  bool AnyMatches(Kind kind, const std::string& name);

  const LoadOptions* options_ = nullptr;
  // The rules, ordered by Kind.
  std::vector<Rule> rules_;
  std::string used_;
  std::unique_ptr<Overrides> overrides_;
  // The position in `rules_` of each override, by dotted name.
  absl::flat_hash_map<std::string, size_t> override_rules_;
};

// Returns whether a dotted name, or a name that it lies under, matches a pattern with the shell's
// wildcards.
bool MatchesPattern(const std::string& name, const std::string& pattern);

// Returns whether a dotted name is that of a torch module's `_extra_state`, or lies under one.
bool IsExtraState(std::string_view name);

// Returns whether the dotted name `name` is `part` or lies under it: "a.b" is within "a", and "ab"
// is not.
bool IsWithin(std::string_view name, std::string_view part);

}  // namespace shardkeep

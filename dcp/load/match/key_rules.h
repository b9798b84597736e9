// What the options of a load say about single keys: parts, drop, overrides and resize.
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

// Notes which rules have applied, so that one with a typing error does not pass unnoticed. In each
// function, `path` lies under `base`, which may be null.
class KeyRules {
 public:
  // No rules.
  KeyRules() = default;
  // On the caller's thread. `options` must outlive the result.
  static absl::StatusOr<KeyRules> Of(const LoadOptions& options);

  // For FlatState and SavedKeys: says which nodes the load leaves out. Null if there are none.
  std::function<bool(const Path&)> Skipper(const Path* base);
  Leeway LeewayFor(const Path* base, const Path& path);
  // Null if there is none.
  const Leaf* OverrideFor(const Path* base, const Path& path);
  // Whether nothing about this key may fail the load.
  bool Forgives(const Path* base, const Path& path) const;
  bool ForgivesMismatch() const;
  Padding padding() const { return options_->padding; }

  // A byte for each rule, which is not 0 if it has applied.
  const std::string& used() const { return used_; }
  // Takes those of all ranks combined. An idle part or override is an error, a pattern a warning.
  absl::Status JudgeIdle(const std::string& used, std::vector<std::string>& warnings) const;

 private:
  enum class Kind : uint8_t { kPart, kDrop, kResize, kOverride };
  struct Rule {
    Kind kind;
    std::string text;
    const Leaf* leaf = nullptr;
  };
  struct Overrides {
    State state;
    FlatState flat;
  };

  bool Skips(const std::string& name);
  bool AnyMatches(Kind kind, const std::string& name);

  const LoadOptions* options_ = nullptr;
  // Overrides come last.
  std::vector<Rule> rules_;
  std::string used_;
  std::unique_ptr<Overrides> overrides_;
  absl::flat_hash_map<std::string, size_t> override_rules_;
};

// Whether a dotted name is that of a module's extra state, or lies under one.
bool IsExtraState(std::string_view name);

// Whether a dotted name is `part`, or lies under it.
bool IsWithin(std::string_view name, std::string_view part);

}  // namespace shardkeep

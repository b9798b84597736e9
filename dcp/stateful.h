// Objects that take part in a State: modules, optimizers, variables, and types of your own. Users
// call Ref or implement Stateful, which the adapters in dcp/torch/ and python/binding/ implement
// too. Saves and loads call the objects.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/planner/note.h"

namespace shardkeep {

// The ways in which the options of a load let a tensor's shape differ from the saved shape:
// LoadOptions::ignore_trailing_ones, and a matching pattern in LoadOptions::resize.
struct Leeway {
  bool trailing_ones = false;
  bool resize = false;

  // Returns whether a tensor that was saved with the shape `saved` may be loaded as `wanted`.
  bool Allows(const Dims& saved, const Dims& wanted) const;
};

// A tensor that the checkpoint holds for a stateful object.
struct SavedTensor {
  Path path;
  DType dtype = DType::kUInt8;
  // The shape of the whole tensor, not of a shard.
  Dims shape;
  Leeway leeway;
};

// What the checkpoint holds for one stateful object, as Stateful::Prepare is shown it. Paths are
// relative to the object.
struct Saved {
  std::vector<SavedTensor> tensors;
  // Returns whether anything is saved at or under a path, or is given for it in
  // LoadOptions::overrides.
  std::function<bool(const Path&)> has;
  // Returns whether the load's `parts` or `drop` leave a path out. `tensors` and `has` do not show
  // saved keys that are left out.
  std::function<bool(const Path&)> leaves_out;

  // The members below are internal, for the Python package.

  // Returns each saved leaf at or under a path: the leaf's path from there, and its description if
  // it is a tensor. `only_own` leaves out the leaves that only other ranks of the same job had.
  std::function<std::vector<std::pair<Path, std::optional<SavedTensor>>>(const Path&,
                                                                         bool only_own)>
      leaves;
  // Reads and returns the saved `param_groups` and `param_names` (see IsParamGroups) at or under a
  // path, each with its path from there. An optimizer needs them before it can lay out its state.
  std::function<absl::StatusOr<std::vector<std::pair<Path, State>>>(const Path&)> tell;
  // Whether a tensor of another shape is only reported, instead of failing the load.
  bool forgives_mismatch = false;
  // The notes that were saved at or under the object.
  std::vector<Note> notes;
  // The version to assume for a module that has no note: unknown, none because its state_dict had
  // no `_metadata`, or the first version.
  enum class Versions : uint8_t { kUnknown, kNone, kFirst };
  Versions versions = Versions::kUnknown;
};

// What a stateful object says about the state that it has just returned from Capture or Prepare.
// Paths are relative to the object.
struct Remarks {
  // The top-level keys of the object's state under which the ranks' copies may differ harmlessly,
  // as a module's buffers do. A load on other ranks takes the copy of the lowest rank that held
  // one.
  std::vector<std::string> buffers;

  // The members below are internal, for the Python package.

  // For a save: notes to store in the index, such as a module's version.
  std::vector<Note> notes;
  // For a load: saved keys that the object's state lacks. What lies under such a key is added to
  // the state, with whole tensors, if no rank wants any of it.
  std::vector<Path> spare;
  // Whether `spare` also takes tensors that were saved sharded.
  bool gathers_spare = false;
  // If true, the object is not handed the plain values that only other ranks of the same job had.
  bool takes_only_own = false;
};

// Internal. The dotted names that an object's own code has found missing or unexpected.
struct Verdict {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

// An object that supplies its own state. A save calls Capture. A load calls Prepare, fills the
// state that Prepare returned, and passes that state to Restore.
//
// The functions are called on the thread that called Save or Load, and objects take their turns in
// the order of their keys, so the functions may run collectives. An error, or an exception, from
// any of the functions fails the save or load on every rank. The codes NotFound, Aborted and
// DataLoss become FailedPrecondition, so that they cannot be taken for a fault of the checkpoint.
class Stateful {
 public:
  virtual ~Stateful() = default;

  // Returns the state to save, which should share the object's tensors instead of copying them.
  // Must not change the object.
  virtual absl::StatusOr<State> Capture() = 0;

  // Returns the state to load into. An object that makes its tensors lazily makes them here, from
  // `saved`. The object itself must not change yet, because the load can still be refused. `saved`
  // is valid only during the call.
  virtual absl::StatusOr<State> Prepare(const Saved& /*saved*/) { return Capture(); }

  // Receives the state from Prepare after every rank has read its data, with any further plain
  // values that were saved for the object.
  virtual absl::Status Restore(State loaded) = 0;

  // Returns remarks on the state that the object has just given. Called after Capture and after
  // Prepare.
  virtual absl::StatusOr<Remarks> Remark() { return Remarks(); }

  // Internal. Called after Restore, and returns the keys that the object found missing or
  // unexpected. The policies of the load apply to those keys.
  virtual Verdict Judge() { return {}; }

  // For an optimizer: returns the local tensors of its parameters. By returning any, the object
  // promises that only its step changes those tensors and the ones from Capture, so that a deferred
  // save may copy them late.
  virtual std::vector<State::Tensor> SteppedParameters() { return {}; }

  // Returns whether the object is a learning-rate scheduler. By default, a run that takes a
  // scheduler from its initial checkpoint goes on from that checkpoint's step.
  virtual bool IsScheduler() const { return false; }
};

// Stores a loaded plain value in a bool, a number or a string. Returns FailedPrecondition if the
// value does not fit the type of `variable`.
template <typename T>
absl::Status Assign(const State& value, T& variable) {
  const auto store = [&](const auto& fitting) {
    variable = static_cast<T>(fitting);
    return absl::OkStatus();
  };
  const int64_t* integer = value.As<int64_t>();
  if constexpr (std::floating_point<T>) {
    if (integer != nullptr) return store(*integer);
    if (const auto* real = value.As<double>()) return store(*real);
  } else if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    if (integer != nullptr && std::in_range<T>(*integer)) return store(*integer);
    const auto* big = value.As<BigInt>();
    if (uint64_t wide = 0;
        big != nullptr && absl::SimpleAtoi(big->digits, &wide) && std::in_range<T>(wide)) {
      return store(wide);
    }
  } else if (const T* same = value.As<T>()) {
    return store(*same);
  }
  return absl::FailedPreconditionError("the saved value " + ToString(value) +
                                       " does not fit the type of its variable");
}

// Returns a State that refers to `variable`: a save reads the variable, and a load sets it. The
// variable must outlive the State. A saved value that does not fit its type fails the load, strict
// or not, after tensors have been filled.
template <typename T>
  requires std::is_arithmetic_v<T> || std::same_as<T, std::string>
State Ref(T& variable) {
  class Reference final : public Stateful {
   public:
    explicit Reference(T& target) : target_(target) {}
    absl::StatusOr<State> Capture() override { return State(target_); }
    absl::Status Restore(State loaded) override { return Assign(loaded, target_); }

   private:
    T& target_;
  };
  return std::make_shared<Reference>(variable);
}

}  // namespace shardkeep

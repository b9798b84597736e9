// Objects that take part in a State: modules, optimizers, variables, and types of your own.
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

// In which ways the options of a load let a tensor's shape differ from the saved one.
struct Leeway {
  bool trailing_ones = false;
  bool resize = false;

  bool Allows(const Dims& saved, const Dims& wanted) const;
};

// A tensor that the checkpoint holds for a stateful object.
struct SavedTensor {
  Path path;
  DType dtype = DType::kUInt8;
  // Of the whole tensor.
  Dims shape;
  Leeway leeway;
};

// What a load has for a stateful object. Paths are from the object downwards.
struct Saved {
  std::vector<SavedTensor> tensors;
  // Whether anything is saved at or under a path, or given for it in `overrides`.
  std::function<bool(const Path&)> has;
  // Whether the options of the load leave a path out. The other two do not show what they do.
  std::function<bool(const Path&)> leaves_out;

  // The rest is internal, for the Python package.

  // Each leaf at and under a path, by its path from there, with what it is if it is a tensor. With
  // `only_own`, it leaves out what only other ranks of the same job had.
  std::function<std::vector<std::pair<Path, std::optional<SavedTensor>>>(const Path&,
                                                                         bool only_own)>
      leaves;
  // What is saved at and under a path, for keys that IsTelling accepts, by its path from there.
  std::function<absl::StatusOr<std::vector<std::pair<Path, State>>>(const Path&)> tell;
  // Whether a tensor of another shape is only reported.
  bool forgives_mismatch = false;
  std::vector<Note> notes;
  // What is known of the version of a module that has no note.
  enum class Versions : uint8_t { kUnknown, kNone, kFirst };
  Versions versions = Versions::kUnknown;
};

// What an object says about the state that it has just given. Paths are from the object downwards.
struct Remarks {
  // The keys of its state under which copies may differ harmlessly, as a module's buffers do. On
  // other ranks, the lowest holder's copy stands for them.
  std::vector<std::string> buffers;

  // The rest is internal, for the Python package.

  // For a save.
  std::vector<Note> notes;
  // For a load: saved keys that the state lacks. What lies under one is added to the state, with
  // whole tensors, if no rank wants any of it.
  std::vector<Path> spare;
  // Whether that holds also for tensors that were saved sharded.
  bool gathers_spare = false;
  // Whether it is not to be handed the plain values that only other ranks of the same job had.
  bool takes_only_own = false;
};

// Internal. The dotted names that an object's own code has found missing or unexpected.
struct Verdict {
  std::vector<std::string> missing;
  std::vector<std::string> unexpected;
};

// Its functions are called on the thread that called Save or Load, and objects take their turns in
// the order of their keys, so the functions may run collectives. An error, or an exception, from
// any of them fails that call on every rank. NotFound, Aborted and DataLoss become
// FailedPrecondition.
class Stateful {
 public:
  virtual ~Stateful() = default;

  // What to save. It should share the object's tensors, and must not change the object.
  virtual absl::StatusOr<State> Capture() = 0;

  // What to load into. An object that makes its tensors lazily makes them here, from `saved`. It
  // must not change yet, because the load can still be refused. `saved` lasts only for the call.
  virtual absl::StatusOr<State> Prepare(const Saved& /*saved*/) { return Capture(); }

  // Receives the state from Prepare after every rank has read its data, with any further plain
  // values that were saved for the object.
  virtual absl::Status Restore(State loaded) = 0;

  // Called after Capture and after Prepare.
  virtual absl::StatusOr<Remarks> Remark() { return Remarks(); }

  // Internal. Called after Restore. The policies of the load apply to what it returns.
  virtual Verdict Judge() { return {}; }

  // For an optimizer: the local tensors of its parameters. It promises that only its step changes
  // those and the tensors from Capture, so that a deferred save may copy them late.
  virtual std::vector<State::Tensor> SteppedParameters() { return {}; }

  // A run that takes a scheduler from its initial checkpoint goes on from that checkpoint's step.
  virtual bool IsScheduler() const { return false; }
};

// Stores a loaded plain value in a bool, a number or a string. An error if it does not fit.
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

// A variable in a State: a save reads it, and a load sets it. It must outlive the State. A saved
// value that does not fit its type fails the load, strict or not, after tensors have been filled.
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

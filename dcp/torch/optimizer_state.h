// Saving and loading the part of an optimizer that its steps change, such as Adam's moments, as
// opposed to its settings. The Optimizer adapter in optimizer.cc calls these classes.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "shardkeep/dcp/stateful.h"
#include "shardkeep/dcp/torch/tensor.h"

namespace shardkeep {

// A member of one of LibTorch's option or state classes that holds a plain value.
struct Field {
  const char* name;
  std::variant<bool*, int64_t*, double*, std::tuple<double, double>*, std::optional<int64_t>*,
               std::optional<std::string>*>
      member;
};
using Fields = std::vector<Field>;

// Returns a map from each field's name to its value.
Map ValuesOf(const Fields& fields);
// Returns a map from each field's name to None, to load into. A field for which the load finds
// nothing stays None.
Map BlanksFor(const Fields& fields);
// Sets each field from the map `values`. A field that the map lacks is left as it is. None also
// leaves a field as it is, except that it clears an optional field.
absl::Status SetFields(const Fields& fields, const State& values);

// One parameter of an optimizer, with the name under which its state is saved.
struct Parameter {
  std::string name;
  at::Tensor tensor;
  // The parameter's sharding, or null if the parameter is whole.
  const Sharding* sharding = nullptr;

  // Returns `like`, a tensor of the parameter's local shape, as a State that is sharded as the
  // parameter is.
  State Wrap(const at::Tensor& like) const;
  // Returns whether a load can fill a tensor of the parameter's shape and dtype from `saved`. False
  // if `saved` is null.
  bool Takes(const SavedTensor* saved) const;
};
using Parameters = std::vector<Parameter>;

// The saved tensors of an optimizer, by dotted name.
class SavedTensors {
 public:
  explicit SavedTensors(const Saved& saved);
  // Returns the saved tensor "state.<parameter>.<field>", or null if there is none.
  const SavedTensor* Find(const Parameter& parameter, const std::string& field) const;
  // Returns whether the options of the load leave out the parameter's state.
  bool LeavesOut(const Parameter& parameter) const {
    return saved_.leaves_out({"state", parameter.name});
  }

 private:
  const Saved& saved_;
  absl::flat_hash_map<std::string, const SavedTensor*> by_name_;
};

// Saves and loads the state of one kind of optimizer. Capture, Prepare and Restore are the steps of
// those names in Stateful, and the first two add to `out`. A parameter's state lies at
// ["state"][name].
class OptimizerState {
 public:
  virtual ~OptimizerState() = default;

  virtual void Capture(const Parameters& parameters, State& out) = 0;
  virtual void Prepare(const Parameters& parameters, const SavedTensors& saved, State& out) = 0;
  // `parameters` are only those that the checkpoint has state or settings for. The optimizer's
  // other parameters keep their state.
  virtual absl::Status Restore(const Parameters& parameters, State& loaded) = 0;
};

// Returns the OptimizerState of an optimizer that keeps separate state for each parameter: Adagrad,
// Adam, AdamW, RMSprop or SGD. Returns null for any other.
std::unique_ptr<OptimizerState> MakeElementwiseState(torch::optim::Optimizer& optimizer);
// Returns the OptimizerState of an LBFGS, or null for any other optimizer.
std::unique_ptr<OptimizerState> MakeLbfgsState(torch::optim::Optimizer& optimizer);

}  // namespace shardkeep

// The part of an optimizer that its steps change, as opposed to its settings.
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

Map ValuesOf(const Fields& fields);
// None for each field, which is what stays there if a load finds nothing.
Map BlanksFor(const Fields& fields);
// None leaves a field as it is, unless the field is optional.
absl::Status SetFields(const Fields& fields, const State& values);

struct Parameter {
  std::string name;
  at::Tensor tensor;
  // Null if the parameter is whole.
  const Sharding* sharding = nullptr;

  // `like` has the parameter's local shape, and is sharded as it is.
  State Wrap(const at::Tensor& like) const;
  // Whether a load fills such a tensor from `saved`, which may be null.
  bool Takes(const SavedTensor* saved) const;
};
using Parameters = std::vector<Parameter>;

// The saved tensors of an optimizer, by dotted name.
class SavedTensors {
 public:
  explicit SavedTensors(const Saved& saved);
  // Null if there is none.
  const SavedTensor* Find(const Parameter& parameter, const std::string& field) const;
  // Whether the load is told to leave out the parameter's state.
  bool LeavesOut(const Parameter& parameter) const {
    return saved_.leaves_out({"state", parameter.name});
  }

 private:
  const Saved& saved_;
  absl::flat_hash_map<std::string, const SavedTensor*> by_name_;
};

// The functions follow Stateful's. A parameter's state lies under "state" and its name.
class OptimizerState {
 public:
  virtual ~OptimizerState() = default;

  virtual void Capture(const Parameters& parameters, State& out) = 0;
  virtual void Prepare(const Parameters& parameters, const SavedTensors& saved, State& out) = 0;
  // `parameters` are those that the checkpoint knows. The others keep their state.
  virtual absl::Status Restore(const Parameters& parameters, State& loaded) = 0;
};

// For the optimizers that keep state for each parameter apart. Null for any other.
std::unique_ptr<OptimizerState> MakeElementwiseState(torch::optim::Optimizer& optimizer);
// Null unless the optimizer is an LBFGS.
std::unique_ptr<OptimizerState> MakeLbfgsState(torch::optim::Optimizer& optimizer);

}  // namespace shardkeep

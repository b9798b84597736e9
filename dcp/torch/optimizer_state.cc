#include "shardkeep/dcp/torch/optimizer_state.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

namespace optim = torch::optim;

template <typename T>
State ValueOf(const T& member) {
  return member;
}
template <typename T>
State ValueOf(const std::optional<T>& member) {
  return member ? State(*member) : State();
}
State ValueOf(const std::tuple<double, double>& pair) {
  return Tuple{std::get<0>(pair), std::get<1>(pair)};
}

template <typename T>
absl::Status Set(const State& value, T& member) {
  if (value.As<None>() != nullptr) return absl::OkStatus();
  // Python's optimizers keep the step, and may keep the learning rate, in a tensor.
  if (const at::Tensor tensor = value.tensor(); tensor.defined() && tensor.numel() == 1) {
    member = tensor.item<T>();
    return absl::OkStatus();
  }
  return Assign(value, member);
}
template <typename T>
absl::Status Set(const State& value, std::optional<T>& member) {
  member.reset();
  return value.As<None>() != nullptr ? absl::OkStatus() : Assign(value, member.emplace());
}
absl::Status Set(const State& value, std::tuple<double, double>& pair) {
  if (value.As<None>() != nullptr) return absl::OkStatus();
  const std::vector<State>* items = value.items();
  if (items == nullptr || items->size() != 2) {
    return absl::FailedPreconditionError("the saved value " + ToString(value) + " is not a pair");
  }
  SK_RETURN_IF_ERROR(Set((*items)[0], std::get<0>(pair)));
  return Set((*items)[1], std::get<1>(pair));
}

// A tensor in a parameter's state, such as Adam's exp_avg.
struct Buffer {
  const char* name;
  at::Tensor* tensor;
  // Whether the tensor exists only under some settings, such as amsgrad.
  bool optional = false;
};

struct Members {
  Fields fields;
  std::vector<Buffer> buffers;
};

Members MembersOf(optim::AdagradParamState& s) {
  return {{{"step", &s.step()}}, {{"sum", &s.sum()}}};
}
Members MembersOf(optim::SGDParamState& s) {
  return {{}, {{"momentum_buffer", &s.momentum_buffer()}}};
}
Members MembersOf(optim::RMSpropParamState& s) {
  return {{{"step", &s.step()}},
          {{"square_avg", &s.square_avg()},
           {"momentum_buffer", &s.momentum_buffer(), true},
           {"grad_avg", &s.grad_avg(), true}}};
}
template <typename AdamState>
Members MembersOf(AdamState& s) {
  return {{{"step", &s.step()}},
          {{"exp_avg", &s.exp_avg()},
           {"exp_avg_sq", &s.exp_avg_sq()},
           {"max_exp_avg_sq", &s.max_exp_avg_sq(), true}}};
}

template <typename ParamState>
class ElementwiseState final : public OptimizerState {
 public:
  explicit ElementwiseState(optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  void Capture(const Parameters& parameters, State& out) override {
    for (const Parameter& parameter : parameters) {
      ParamState* live = Find(parameter);
      if (live == nullptr) continue;
      const Members members = MembersOf(*live);
      State& node = out["state"][parameter.name] = ValuesOf(members.fields);
      for (const Buffer& buffer : members.buffers) {
        if (buffer.tensor->defined()) node[buffer.name] = parameter.Wrap(*buffer.tensor);
      }
    }
  }

  void Prepare(const Parameters& parameters, const SavedTensors& saved, State& out) override {
    unfit_.clear();
    for (const Parameter& parameter : parameters) {
      ParamState* live = Find(parameter);
      ParamState copy = live != nullptr ? *live : ParamState();
      Members members = MembersOf(copy);
      const auto find = [&](const Buffer& buffer) { return saved.Find(parameter, buffer.name); };
      if (saved.LeavesOut(parameter)) unfit_.insert(parameter.name);
      if (std::ranges::none_of(members.buffers, find)) continue;
      std::erase_if(members.buffers,
                    [&](const Buffer& b) { return b.optional && find(b) == nullptr; });
      // State that cannot be loaded whole is still asked for, so that the load reports it, but
      // Restore does not use it.
      const bool fits = std::ranges::all_of(
          members.buffers, [&](const Buffer& buffer) { return parameter.Takes(find(buffer)); });
      if (!fits) unfit_.insert(parameter.name);
      State& node = out["state"][parameter.name] = BlanksFor(members.fields);
      for (const Buffer& buffer : members.buffers) {
        // The load does not fill a resized tensor beyond the saved shape, so a new one starts as
        // zeros.
        const bool resized = fits && find(buffer)->leeway.resize;
        node[buffer.name] = parameter.Wrap(fits && buffer.tensor->defined() ? *buffer.tensor
                                           : resized ? at::zeros_like(parameter.tensor)
                                                     : at::empty_like(parameter.tensor));
      }
    }
  }

  absl::Status Restore(const Parameters& parameters, State& loaded) override {
    for (const Parameter& parameter : parameters) {
      if (unfit_.contains(parameter.name)) continue;
      auto restored = std::make_unique<ParamState>();
      const Members members = MembersOf(*restored);
      State& node = loaded["state"][parameter.name];
      for (const Buffer& buffer : members.buffers) *buffer.tensor = node[buffer.name].tensor();
      if (members.buffers[0].tensor->defined()) {
        SK_RETURN_IF_ERROR(Within(Quoted(parameter.name), SetFields(members.fields, node)));
        optimizer_.state()[parameter.tensor.unsafeGetTensorImpl()] = std::move(restored);
      } else if (!std::is_same_v<ParamState, optim::AdagradParamState>) {
        // Adagrad alone makes its state when it is constructed, and cannot step without it.
        optimizer_.state().erase(parameter.tensor.unsafeGetTensorImpl());
      }
    }
    return absl::OkStatus();
  }

 private:
  ParamState* Find(const Parameter& parameter) const {
    const auto found = optimizer_.state().find(parameter.tensor.unsafeGetTensorImpl());
    return found == optimizer_.state().end() ? nullptr : &dynamic_cast<ParamState&>(*found->second);
  }

  optim::Optimizer& optimizer_;
  // The parameters whose state Restore leaves alone, because the saved state does not fit or is
  // left out.
  absl::flat_hash_set<std::string> unfit_;
};

}  // namespace

Map ValuesOf(const Fields& fields) {
  Map values;
  for (const Field& field : fields) {
    values[field.name] =
        std::visit([](const auto* member) { return ValueOf(*member); }, field.member);
  }
  return values;
}

Map BlanksFor(const Fields& fields) {
  Map blanks;
  for (const Field& field : fields) blanks[field.name] = None();
  return blanks;
}

absl::Status SetFields(const Fields& fields, const State& values) {
  for (const Field& field : fields) {
    const State* value = values.Find({field.name});
    if (value == nullptr) continue;
    SK_RETURN_IF_ERROR(Within(
        field.name, std::visit([&](auto* member) { return Set(*value, *member); }, field.member)));
  }
  return absl::OkStatus();
}

State Parameter::Wrap(const at::Tensor& like) const {
  return sharding == nullptr ? State(like) : DTensor(like, *sharding);
}

bool Parameter::Takes(const SavedTensor* saved) const {
  const std::optional<DType> dtype = DTypeOf(tensor);
  const Dims local(tensor.sizes().begin(), tensor.sizes().end());
  return saved != nullptr && dtype && (saved->dtype == *dtype || CanCast(saved->dtype, *dtype)) &&
         saved->leeway.Allows(saved->shape, sharding == nullptr ? local : sharding->shape());
}

SavedTensors::SavedTensors(const Saved& saved) : saved_(saved) {
  for (const SavedTensor& tensor : saved.tensors) by_name_[Dotted(tensor.path)] = &tensor;
}

const SavedTensor* SavedTensors::Find(const Parameter& parameter, const std::string& field) const {
  const auto found = by_name_.find(absl::StrCat("state.", parameter.name, ".", field));
  return found == by_name_.end() ? nullptr : found->second;
}

std::unique_ptr<OptimizerState> MakeElementwiseState(optim::Optimizer& optimizer) {
  std::unique_ptr<OptimizerState> state;
  const auto consider = [&]<typename Options, typename ParamState>() {
    if (dynamic_cast<Options*>(&optimizer.defaults()) == nullptr) return;
    state = std::make_unique<ElementwiseState<ParamState>>(optimizer);
  };
  consider.operator()<optim::AdagradOptions, optim::AdagradParamState>();
  consider.operator()<optim::AdamOptions, optim::AdamParamState>();
  consider.operator()<optim::AdamWOptions, optim::AdamWParamState>();
  consider.operator()<optim::RMSpropOptions, optim::RMSpropParamState>();
  consider.operator()<optim::SGDOptions, optim::SGDParamState>();
  return state;
}

}  // namespace shardkeep

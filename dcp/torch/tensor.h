// What the other files of this folder need of the bridge to LibTorch.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "shardkeep/dcp/torch/adapters.h"

namespace shardkeep {

// Nothing for a type that cannot be saved.
std::optional<DType> DTypeOf(const at::Tensor& tensor);

// Refuses a name that is no parameter or buffer of the module.
absl::Status CheckShardings(const torch::nn::Module& module, const Shardings& shardings);

}  // namespace shardkeep

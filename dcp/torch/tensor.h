// Helpers that the Module and Optimizer adapters in this folder share. tensor.cc also implements
// the interfaces of dcp/array.h for LibTorch, and the members of State and DTensor that use an
// at::Tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "shardkeep/dcp/torch/adapters.h"

namespace shardkeep {

// Returns the engine's dtype for `tensor`, or nullopt if its type cannot be saved.
std::optional<DType> DTypeOf(const at::Tensor& tensor);

// Returns InvalidArgument if `shardings` has a name that is no parameter or buffer of `module`.
absl::Status CheckShardings(const torch::nn::Module& module, const Shardings& shardings);

}  // namespace shardkeep

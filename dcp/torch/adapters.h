// LibTorch's modules, optimizers, schedulers and random generator as parts of a State. C++ trainers
// call these functions when they build their state.
//
//   State state = Map{{"model", Module(*model)}, {"optimizer", Optimizer(adam, *model)}};
//
// Each function returns an adapter: a stateful object that refers to the LibTorch objects, which
// must outlive it. An adapter looks at its objects anew in every save and load.
#pragma once

#include <map>
#include <string>

#include "shardkeep/dcp/state.h"

namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
}  // namespace torch::optim

namespace shardkeep {

// For a module that holds shards: which part of a global tensor each parameter or buffer is, by its
// name. Tensors that are not listed are whole. A name that the module lacks is an error.
using Shardings = std::map<std::string, Sharding>;

// Returns an adapter for the parameters and buffers of `module`, under their dotted names.
State Module(torch::nn::Module& module, Shardings shardings = {});

// Returns an adapter for the state and settings of an Adagrad, Adam, AdamW, LBFGS, RMSprop or SGD.
// They are saved under the names that its parameters have in `module`, and the state is sharded as
// the parameters are. A load needs no step first, and leaves the optimizer with exactly the state
// that was saved. Groups may be in another order, but parameters that share a group must have been
// saved with the same settings.
State Optimizer(torch::optim::Optimizer& optimizer, torch::nn::Module& module,
                Shardings shardings = {});

// Returns an adapter for the step count of `scheduler` and the learning rates that it has set. A
// load sets those rates in `optimizer`, whether or not the optimizer is loaded too.
State Scheduler(torch::optim::LRScheduler& scheduler, torch::optim::Optimizer& optimizer);

// Returns an adapter for this rank's default random generators: the CPU's, and the current GPU's if
// the rank uses one. In a load on another world size, ranks that were not saved keep their own
// seed.
State RngState();

}  // namespace shardkeep

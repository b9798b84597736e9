// LibTorch's modules, optimizers, schedulers and random generator as parts of a State.
//
//   State state = Map{{"model", Module(*model)}, {"optimizer", Optimizer(adam, *model)}};
//
// An adapter refers to its objects, which must outlive it. It looks at them anew in every call.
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
// name. Those that are not listed are whole. A name that the module lacks is an error.
using Shardings = std::map<std::string, Sharding>;

// The parameters and buffers, under their dotted names.
State Module(torch::nn::Module& module, Shardings shardings = {});

// The state and settings of an Adagrad, Adam, AdamW, LBFGS, RMSprop or SGD, under the names that
// its parameters have in `module`, and sharded as they are. A load needs no step first, and leaves
// the optimizer with exactly the state that was saved. Groups may be in another order, but
// parameters that share a group must have been saved with the same settings.
State Optimizer(torch::optim::Optimizer& optimizer, torch::nn::Module& module,
                Shardings shardings = {});

// The step count of a scheduler, and the rates that it has set. A load sets those in `optimizer`,
// whether that is loaded too or not.
State Scheduler(torch::optim::LRScheduler& scheduler, torch::optim::Optimizer& optimizer);

// This rank's default generators: the CPU's, and the current GPU's if the rank uses one. On another
// world size, new ranks keep their own seed.
State RngState();

}  // namespace shardkeep

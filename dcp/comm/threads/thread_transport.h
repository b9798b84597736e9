// The Transport that moves tensors in host memory between ranks that are threads of one process.
// Communicator::Threads gives one to each rank.
#pragma once

#include <memory>
#include <vector>

#include "shardkeep/dcp/transport.h"

namespace shardkeep {

// Returns the transports of `size` ranks, in rank order. A receiver copies straight out of the
// sender's memory.
std::vector<std::unique_ptr<Transport>> MakeThreadTransports(int size);

}  // namespace shardkeep

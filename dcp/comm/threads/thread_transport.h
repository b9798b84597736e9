// Tensors in host memory, between ranks that are threads.
#pragma once

#include <memory>
#include <vector>

#include "shardkeep/dcp/transport.h"

namespace shardkeep {

// One for each rank. A receiver copies straight out of the sender's memory.
std::vector<std::unique_ptr<Transport>> MakeThreadTransports(int size);

}  // namespace shardkeep

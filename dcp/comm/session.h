// What a communicator remembers between calls.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardkeep/dcp/comm/communicator.h"

namespace shardkeep {

struct SavePlan;

struct Session {
  std::atomic<bool> busy = false;
  // Calls are numbered, so that a late message of one is not taken for a message of the next.
  uint64_t operations = 0;
  // Messages of calls that this rank has not begun.
  std::vector<Communicator::Message> early;
  std::shared_ptr<SavePlan> plan;
};

}  // namespace shardkeep

// A store in this process's memory, for tests and for ranks that are threads.
#pragma once

#include <memory>

#include "shardkeep/storage/store.h"

namespace shardkeep {

// A folder exists while there is a file under it.
std::shared_ptr<Store> MakeMemoryStore();

}  // namespace shardkeep

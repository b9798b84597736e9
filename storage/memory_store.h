// A store in this process's memory, for tests and for programs whose ranks are threads. The caller
// puts it into a Location.
#pragma once

#include <memory>

#include "shardkeep/storage/store.h"

namespace shardkeep {

// Returns an empty store. A folder exists in it only while there is a file under that folder.
std::shared_ptr<Store> MakeMemoryStore();

}  // namespace shardkeep

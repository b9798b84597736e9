// A Store whose requests are calls of an fsspec file system, in Python. Arguments makes one for a
// path that shardkeep._stores resolves to such a file system.
#pragma once

#include <memory>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/storage/store.h"

namespace shardkeep::python {

// Returns a store over `files`, which is a shardkeep._fsspec_store.FsspecStore. Each request takes
// the GIL.
std::shared_ptr<Store> MakeFsspecStore(py::object files);

}  // namespace shardkeep::python

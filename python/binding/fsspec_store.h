// A store whose requests are calls of Python code.
#pragma once

#include <memory>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/storage/store.h"

namespace shardkeep::python {

// `files` is a shardkeep._fsspec.Files.
std::shared_ptr<Store> MakeFsspecStore(py::object files);

}  // namespace shardkeep::python

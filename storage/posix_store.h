// The store for local and network file systems.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "shardkeep/storage/store.h"

namespace shardkeep {

struct PosixOptions {
  // Whether large transfers bypass the page cache where the file system allows it.
  bool direct_io = true;

  // Called, from any thread, before each system call, with its name ("pwrite", "fsync") and path.
  // A result other than 0 is taken as that call's errno, and the call is not made. For testing what
  // a program does when storage fails. Which calls are made may change between releases.
  std::function<int(std::string_view call, const std::string& path)> intercept;
};

std::shared_ptr<Store> MakePosixStore(PosixOptions options = {});

}  // namespace shardkeep

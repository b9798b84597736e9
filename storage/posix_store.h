// The store for local and network file systems. Location makes one for every path that is no URL,
// so a program calls MakePosixStore only to choose other options.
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

  // A hook for testing what a program does when storage fails. If set, it is called from any thread
  // before most system calls, with the call's name ("pwrite", "fsync") and path. A result other
  // than 0 is taken as that call's errno, and the call is not made. Which calls are made may change
  // between releases.
  std::function<int(std::string_view call, const std::string& path)> intercept;
};

std::shared_ptr<Store> MakePosixStore(PosixOptions options = {});

}  // namespace shardkeep

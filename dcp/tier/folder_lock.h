// The shared `flock` by which a job tells other jobs that it is using a node's folder. NodeStorage
// takes it.
#pragma once

#include <string>

#include "shardkeep/storage/stores/posix_file.h"

namespace shardkeep {

// The lock ends with the object, or with the process. A forked child, such as the worker of a data
// loader, does not keep it alive. A folder that cannot be locked is no error.
class FolderLock {
 public:
  // With `only_if_free`, takes no lock if someone else has one.
  FolderLock(const std::string& folder, bool only_if_free);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  // Returns whether someone else's lock has kept this one from being taken.
  bool was_refused() const { return was_refused_; }

 private:
  posix::Descriptor descriptor_;
  bool was_refused_ = false;
};

}  // namespace shardkeep

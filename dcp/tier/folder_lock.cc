#include "shardkeep/dcp/tier/folder_lock.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>

#include <cerrno>
#include <mutex>
#include <set>

namespace shardkeep {
namespace {

// The descriptors of all locks, which a forked child closes.
struct Registry {
  std::mutex mutex;
  std::set<posix::Descriptor*> descriptors;
};

Registry& All() {
  static Registry& registry = []() -> Registry& {
    ::pthread_atfork([] { All().mutex.lock(); }, [] { All().mutex.unlock(); },
                     [] {
                       for (posix::Descriptor* descriptor : All().descriptors) *descriptor = {};
                       All().mutex.unlock();
                     });
    return *new Registry;
  }();
  return registry;
}

}  // namespace

FolderLock::FolderLock(const std::string& folder, bool only_if_free) {
  const std::scoped_lock lock(All().mutex);
  All().descriptors.insert(&descriptor_);
  descriptor_ = {{}, folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW};
  const auto is_refused = [&](int kind) {
    return ::flock(descriptor_.get(), kind | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  };
  was_refused_ = (only_if_free && is_refused(LOCK_EX)) || is_refused(LOCK_SH);
}

FolderLock::~FolderLock() {
  const std::scoped_lock lock(All().mutex);
  // A child that has only just been forked may not have closed its descriptor yet.
  ::flock(descriptor_.get(), LOCK_UN);
  descriptor_ = {};
  All().descriptors.erase(&descriptor_);
}

}  // namespace shardkeep

#include "shardkeep/dcp/tier/node_storage.h"

#include <fcntl.h>
#include <sys/file.h>

#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/tier/mirror.h"

namespace shardkeep {
namespace {

posix::Descriptor OpenToLock(const TierFolder& folder) {
  return {{}, folder.path().path(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW};
}

}  // namespace

absl::Status NodeStorage::Open(Operation& operation, Communicator& comm, bool background) {
  SK_ASSIGN_OR_RETURN(nodes_, Nodes::Find(operation, folder));
  is_leader_ = nodes_.IsLeader(operation.rank());
  if (mirrors() == 0) return absl::OkStatus();
  if (!comm.session().await_saves) comm.session().await_saves = PendingSave::AwaitAll;
  transport_ = background ? comm.background_transport() : comm.transport();
  // While a folder is missing, the ranks may yet turn out to be one node.
  if (!transport_.ok()) return nodes_.problem().empty() ? transport_.status() : absl::OkStatus();
  return Within("connecting the nodes for mirrors", ConnectMirrors(operation, transport()));
}

absl::StatusOr<std::string> NodeStorage::Prepare(Operation& operation) {
  if (!nodes_.problem().empty()) {
    SK_ASSIGN_OR_RETURN(nodes_, Nodes::Find(operation, folder));
    is_leader_ = nodes_.IsLeader(operation.rank());
    if (!nodes_.problem().empty()) return nodes_.problem();
  }
  if (mirrors() > 0 && !transport_.ok()) return std::string(transport_.status().message());
  if (has_cleared_) return "";
  // What cannot be removed only takes room.
  SK_RETURN_IF_ERROR(operation.Work([&] {
    if (is_leader_) folder.RemoveAllBut(inherited_).IgnoreError();
    return absl::OkStatus();
  }));
  SK_RETURN_IF_ERROR(operation.Barrier());
  has_cleared_ = true;
  return "";
}

void NodeStorage::Inherit(std::set<std::string> names) {
  inherited_ = std::move(names);
  published_.clear();
  files = {};
  // A forked child may have the descriptor too, so closing it would not end the lock.
  ::flock(lock_.get(), LOCK_UN);
  has_cleared_ = false;
}

absl::Status NodeStorage::Publish(const std::string& name, const Index& index, bool pinned) {
  published_.insert(name);
  // The folder may have been wiped since the last save. A save needs no lock, so one that cannot be
  // had is no error.
  posix::Descriptor lock = OpenToLock(folder);
  if (::flock(lock.get(), LOCK_SH | LOCK_NB) == 0) {
    ::flock(lock_.get(), LOCK_UN);
    lock_ = std::move(lock);
  }
  return folder.Publish(name, index, pinned);
}

absl::StatusOr<bool> NodeStorage::IsUsedByAnother(Operation& operation) const {
  bool is_locked = false;
  if (is_leader_) {
    const posix::Descriptor probe = OpenToLock(folder);
    is_locked = ::flock(probe.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  }
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> any, operation.Greatest({is_locked ? 1 : 0}));
  return any.at(0) != 0;
}

void NodeStorage::Tidy(const std::set<std::string>& needed) {
  if (!is_leader_ || !has_cleared_) return;
  std::erase_if(inherited_, [&](const std::string& name) {
    return !needed.contains(name) && folder.Remove(name).ok();
  });
  // The files stay, for their ranks to fill again.
  std::erase_if(published_, [&](const std::string& name) {
    return !needed.contains(name) && folder.Unpublish(name).ok();
  });
}

}  // namespace shardkeep

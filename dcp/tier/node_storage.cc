#include "shardkeep/dcp/tier/node_storage.h"

#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/tier/mirror.h"

namespace shardkeep {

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
  lock_ = nullptr;
  has_cleared_ = false;
}

absl::Status NodeStorage::MakeFolder() {
  SK_RETURN_IF_ERROR(folder.Make());
  // The folder may have been wiped since the last save, and the old lock with it.
  if (is_leader_) lock_ = std::make_unique<FolderLock>(folder.path().path(), false);
  return absl::OkStatus();
}

absl::Status NodeStorage::Publish(const std::string& name, const Index& index, bool pinned,
                                  bool exported) {
  published_.insert(name);
  return folder.Publish(name, index, pinned, exported);
}

absl::StatusOr<std::shared_ptr<FolderLock>> NodeStorage::Claim(Operation& operation) const {
  // A rank that is no leader gets the lock of nothing.
  auto lock = std::make_shared<FolderLock>(is_leader_ ? folder.path().path() : "", true);
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> refused,
                      operation.Greatest({lock->was_refused() ? 1 : 0}));
  return refused.at(0) != 0 ? nullptr : std::move(lock);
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

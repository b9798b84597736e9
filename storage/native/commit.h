// How a save becomes a checkpoint. If the job dies during a step, a reader sees what is on the
// right.
//
//   1. One rank checks the destination.                                      the old checkpoint
//   2. It clears what earlier saves left, and makes the save's ticket.       the old checkpoint
//   3. Each rank writes and syncs its files, under names unique to the save. the old checkpoint
//   4. One rank checks that it sees every file (CheckVisible).               the old checkpoint
//   5. Every rank promises not to remove its files.                          the old checkpoint
//   6. One rank turns the ticket into index.pb, in one durable step.         the old or the new one
//   7. It removes the files that the replaced index named.                   the new checkpoint
//
// Files without an index may belong to a job that is still alive. So whoever clears them first
// retires their ticket for a tombstone. Only one of that and step 6 can succeed, and a save
// never publishes an index whose files are gone. The tombstone goes last, so that files with none
// of the three are known to have lost their index, and are left alone.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {

// Catches a path that leads to different disks on different ranks.
absl::Status CheckVisible(const Location& file, int64_t size, uint64_t save_id, int writer);

inline constexpr char kTicketSuffix[] = ".pending";
inline constexpr char kTombstoneSuffix[] = ".discarded";
// A symbolic link that is about to be moved elsewhere.
inline constexpr char kLinkSuffix[] = ".link";

// The path of a save's file with one of these suffixes.
std::string FileOfSave(const Location& folder, uint64_t save_id, const char* suffix);

// Nothing for a name that no save would give to a file.
std::optional<uint64_t> SaveOf(std::string_view name);
// The saves that any of these files belong to.
std::set<uint64_t> SavesIn(const std::vector<std::string>& names);

absl::Status RemoveFiles(const Location& folder, const std::vector<std::string>& names);

absl::Status IssueTicket(const Location& folder, uint64_t save_id);

// The error of a save to a folder that holds a checkpoint, of which `name` is a file.
absl::Status Occupied(const Location& folder, const std::string& name);

// The error of a save whose ticket was taken away.
absl::Status Fenced(const Location& folder);

// Aborted if the ticket was taken away.
absl::Status PublishIndex(const Location& folder, const Index& index, IfExists if_exists);

enum class Tombstone : uint8_t { kRemove, kKeep };

// Makes sure that a save cannot commit, and removes its files and uploads. Does nothing to one that
// has committed and is still the folder's checkpoint.
absl::Status Discard(const Location& folder, uint64_t save_id,
                     Tombstone tombstone = Tombstone::kRemove);

// The same for the caller's own save, which has failed. Its ranks may have made files after another
// job took away both the ticket and the tombstone.
absl::Status Withdraw(const Location& folder, uint64_t save_id, Tombstone tombstone);

}  // namespace shardkeep

// The commit protocol: how a save becomes a checkpoint. CommitRounds (dcp/save/commit_rounds.h)
// runs the steps, and the Destinations and RunFolder call the functions below. If the job dies
// during a step, a reader sees what is on the right.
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
// replaces their ticket with a tombstone. Either that replacement or step 6 succeeds, never both,
// so a save never publishes an index whose files are gone. The tombstone is removed last. Files
// with no ticket, tombstone or index are therefore known to have lost their index, and are left
// alone.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {

// Step 4: checks that this rank sees `file`, which rank `writer` wrote, at its full `size`. The
// check catches a path that leads to different disks on different ranks. If the file is missing
// because the save was cleared away, returns the error of TicketLost.
absl::Status CheckVisible(const Location& file, int64_t size, uint64_t save_id, int writer);

inline constexpr char kTicketSuffix[] = ".pending";
inline constexpr char kTombstoneSuffix[] = ".discarded";
// The suffix of a temporary name, such as that of a symbolic link that is about to become a run's
// `latest`.
inline constexpr char kLinkSuffix[] = ".link";

// Returns the path of the save's file with one of the three suffixes above, such as
// folder/5f1c0e9a77b3d204.pending.
std::string FileOfSave(const Location& folder, uint64_t save_id, const char* suffix);

// Returns the id of the save that a file of this name belongs to, or nullopt for a name that no
// save would give to a file.
std::optional<uint64_t> SaveOf(std::string_view name);
// Returns the ids of the saves that any of these files belong to.
std::set<uint64_t> SavesIn(const std::vector<std::string>& names);

absl::Status RemoveFiles(const Location& folder, const std::vector<std::string>& names);

// Creates the save's ticket in `folder`, durably.
absl::Status IssueTicket(const Location& folder, uint64_t save_id);

// Returns the AlreadyExists error for a save to a folder that holds a checkpoint, of which `name`
// is a file.
absl::Status Occupied(const Location& folder, const std::string& name);

// Returns the Aborted error for a save whose ticket another job has taken away.
absl::Status TicketLost(const Location& folder);

// Step 6: turns the save's ticket into index.pb. Returns Aborted if the ticket was taken away, and
// AlreadyExists if the folder has an index and `if_exists` is kFail.
absl::Status PublishIndex(const Location& folder, const Index& index, IfExists if_exists);

// Whether clearing a save ends by removing its tombstone. A tombstone that is kept marks the files
// that a slow rank creates later as litter.
enum class Tombstone : uint8_t { kRemove, kKeep };

// Makes sure that the save `save_id` cannot commit, and removes its files and uploads. Does nothing
// to a save that has committed and is still the folder's checkpoint, or to files that have lost
// their index.
absl::Status Discard(const Location& folder, uint64_t save_id,
                     Tombstone tombstone = Tombstone::kRemove);

// Like Discard, for the caller's own save, which has failed. Also removes files that have neither a
// ticket nor a tombstone, since the save's ranks may have created them after another job took both
// away.
absl::Status Withdraw(const Location& folder, uint64_t save_id, Tombstone tombstone);

}  // namespace shardkeep

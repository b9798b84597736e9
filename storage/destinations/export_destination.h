// The Destination of an export to a foreign format, which dcp/export/exporter.cc uses. Other tools'
// files have fixed names, so they are written in a hidden draft folder, by steps 2 to 5 of
// storage/native/commit.h, and then moved.
//
// The next export to the same path clears the drafts that it finds. Before it removes a draft's
// files, it renames the draft or removes its ticket. So an export whose job is still alive fails,
// and is never published with files missing.
#pragma once

#include <cstdint>
#include <memory>

#include "shardkeep/storage/destinations/destination.h"

namespace shardkeep {

// How the finished draft gets to the export's path.
enum class Arrival : uint8_t {
  // The export is a single file, which is moved out of the draft.
  kFile,
  // The target folder does not exist, and the draft is renamed to it.
  kNewFolder,
  // The target folder holds no checkpoint, and either exists, perhaps as a mount point, or is in an
  // object store. The draft is made inside it, and the draft's files move up. The file that makes
  // readers see a checkpoint moves last.
  kIntoFolder,
  // The target folder holds a checkpoint, and swaps names with the draft. The files that were no
  // part of the old checkpoint then move back.
  kSwap,
};

// The tag of the refusal to overwrite a folder that cannot be swapped.
inline constexpr char kCannotSwapTag[] = "shardkeep/cannot_swap";

// Checks `target` and returns how the export gets there: step 1, which one rank runs. `is_folder`
// says whether the format is a folder or one file. Without `overwrite`, returns AlreadyExists if
// anything but an empty folder is there.
absl::StatusOr<Arrival> ChooseArrival(const Location& target, bool is_folder, bool overwrite);

// Returns the destination for an export to `target`. Every rank passes the `arrival` that
// ChooseArrival returned.
absl::StatusOr<std::unique_ptr<Destination>> AsExport(const Location& target, Arrival arrival,
                                                      bool overwrite);

}  // namespace shardkeep

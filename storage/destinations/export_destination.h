// How an export takes its place. Other tools' files have fixed names, so they are written in a
// hidden draft folder, by steps 2 to 5 of commit.h, and then moved.
//
// The next export to the same path clears the drafts that it finds. It fences them first, so one
// whose job is still alive fails, and is never published with files missing.
#pragma once

#include <cstdint>
#include <memory>

#include "shardkeep/storage/destinations/destination.h"

namespace shardkeep {

enum class Arrival : uint8_t {
  // The draft's one file is renamed.
  kFile,
  // The draft is renamed.
  kNewFolder,
  // The folder is there, perhaps as a mount point, or is of an object store, and holds no
  // checkpoint. The draft is made in it, and its files move up, the one that completes them last.
  kIntoFolder,
  // The draft and the folder swap names. Then what was no part of the old checkpoint moves back.
  kSwap,
};

// The tag of the refusal to overwrite a folder that cannot be swapped.
inline constexpr char kCannotSwapTag[] = "shardkeep/cannot_swap";

// Step 1, on one rank. AlreadyExists if anything but an empty folder is there, unless `overwrite`.
absl::StatusOr<Arrival> ChooseArrival(const Location& target, bool is_folder, bool overwrite);

absl::StatusOr<std::unique_ptr<Destination>> AsExport(const Location& target, Arrival arrival,
                                                      bool overwrite);

}  // namespace shardkeep

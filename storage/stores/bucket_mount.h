// Recognises a bucket that is mounted as a folder. The POSIX store's Require calls it before a save
// or a listing of a run relies on the file system.
//
// Such a mount looks like a file system and keeps none of its promises: `fsync` returns before the
// object is in the bucket, a rename is a copy or is refused, and listings may be minutes old.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// Returns Unimplemented, with the URL to use instead, if `path` is on a mount that cannot meet
// `need`. `path` must be absolute and have no links. `mounts` is the text of /proc/self/mountinfo,
// which the second overload reads itself.
absl::Status RefuseBucketMount(Need need, const std::string& path, const std::string& mounts);
absl::Status RefuseBucketMount(Need need, const std::string& path);

}  // namespace shardkeep

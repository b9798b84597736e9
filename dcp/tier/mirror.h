// Sends a rank's finished files to the ranks that keep their mirrors, and receives the mirrors that
// it keeps itself. LocalSave calls Mirror.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shardkeep/dcp/tier/local_file.h"
#include "shardkeep/dcp/tier/nodes.h"

namespace shardkeep {

struct MirroredFile {
  std::shared_ptr<LocalFile> file;
  int64_t size = 0;
};

// Collective, and ends with a round. Waits until `transport` has connected the ranks.
absl::Status ConnectMirrors(Operation& operation, Transport& transport);

// Collective. Sends `own` along every outgoing route, and fills and finishes
// `received`, which has the files of each incoming route. A file that cannot be read or written is
// no error, but sets that file's failure.
absl::Status Mirror(Operation& operation, Transport& transport, const MirrorRoutes& routes,
                    std::span<const MirroredFile> own,
                    const std::vector<std::vector<MirroredFile>>& received);

}  // namespace shardkeep

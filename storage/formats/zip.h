// Reading a zip archive that is a run of a file. Anything wrong with it is DataLoss.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/formats/packing.h"

namespace shardkeep {

inline constexpr int64_t kLargestZipDirectory = int64_t{256} << 20;

class Zip {
 public:
  struct Member {
    std::string name;
    // Of its local header, from the start of the archive.
    int64_t offset = 0;
    int64_t packed_size = 0;
    int64_t size = 0;
    uint32_t crc = 0;
    int method = 0;
    bool encrypted = false;
  };

  // Reads only the directory.
  static absl::StatusOr<Zip> Open(ReadFile& file, Range bytes);

  // Sorted by name.
  const std::vector<Member>& members() const { return members_; }
  // Null if there is none.
  const Member* Find(std::string_view name) const;
  // A hash of the directory, which has each member's CRC.
  uint64_t id() const { return id_; }

  // Reads the member's local header.
  absl::StatusOr<Packed> Locate(ReadFile& file, const Member& member) const;
  // Checks its CRC too.
  absl::StatusOr<std::string> Read(ReadFile& file, const Member& member, int64_t most) const;
  absl::Status CheckCrcs(ReadFile& file) const;

 private:
  Range bytes_;
  std::vector<Member> members_;
  uint64_t id_ = 0;
};

}  // namespace shardkeep

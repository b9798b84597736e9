// A zip archive that is a run of a file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/foreign/compression.h"
#include "shardkeep/storage/foreign/framed_file.h"

namespace shardkeep {

inline constexpr int64_t kLargestZipDirectory = int64_t{256} << 20;

// Reads one. Anything wrong with it is DataLoss.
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

// Appends one to a file. Nothing is compressed.
class ZipWriter {
 public:
  // Of each record in the file, so that a mapped tensor is aligned.
  static constexpr int64_t kAlignment = 64;

  explicit ZipWriter(FramedFile& file) : file_(file), start_(file.size()) {}

  void Add(std::string name, std::string_view contents);
  void Add(std::string name, Record record);
  void Finish();

 private:
  struct Member {
    std::string name;
    int64_t size = 0;
    uint32_t crc = 0;
    // Its number in the file, or -1 if the CRC is known.
    int record = -1;
    int64_t offset = 0;
  };

  void Begin(Member member, int64_t alignment);

  FramedFile& file_;
  int64_t start_;
  std::vector<Member> members_;
};

}  // namespace shardkeep

// Reads and writes a zip archive that occupies a byte range of a file. TorchArchive reads the zips
// of torch.save with Zip, and AppendArchive writes them with ZipWriter.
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

// The directory of a zip archive, through which its members are found and read. A damaged archive
// gives DataLoss. Every `file` argument must be the file that the archive was opened from.
class Zip {
 public:
  struct Member {
    std::string name;
    // The offset of the member's local header, from the start of the archive.
    int64_t offset = 0;
    // The member's size in the archive, and its size after decompression.
    int64_t packed_size = 0;
    int64_t size = 0;
    uint32_t crc = 0;
    // Zip's number for the compression method: 0 for none, and 8 for deflate.
    int method = 0;
    bool encrypted = false;
  };

  // Opens the archive that occupies `bytes` of the file. Only the directory is read.
  static absl::StatusOr<Zip> Open(ReadFile& file, Range bytes);

  // Returns the members, sorted by name.
  const std::vector<Member>& members() const { return members_; }
  // Returns the member with this name, or null if there is none.
  const Member* Find(std::string_view name) const;
  // Returns a hash of the directory, which includes each member's CRC.
  uint64_t id() const { return id_; }

  // Returns where the member's data lies in the file, which takes a read of its local header.
  // Returns Unimplemented if the member is encrypted, or compressed by another method than deflate.
  absl::StatusOr<Packed> Locate(ReadFile& file, const Member& member) const;
  // Returns the member's decompressed contents, after checking their CRC. Returns DataLoss if they
  // are more than `most` bytes.
  absl::StatusOr<std::string> Read(ReadFile& file, const Member& member, int64_t most) const;
  // Reads every member and checks its CRC.
  absl::Status CheckCrcs(ReadFile& file) const;

 private:
  Range bytes_;
  std::vector<Member> members_;
  uint64_t id_ = 0;
};

// Appends a zip archive to a FramedFile, which must outlive the writer. Nothing is compressed.
class ZipWriter {
 public:
  // Each record's offset in the file is a multiple of this, so that a memory-mapped tensor is
  // aligned.
  static constexpr int64_t kAlignment = 64;

  explicit ZipWriter(FramedFile& file) : file_(file), start_(file.size()) {}

  // Adds a member whose contents are known.
  void Add(std::string name, std::string_view contents);
  // Adds a member whose contents are a record, which the engine fills in later.
  void Add(std::string name, Record record);
  // Appends the directory. Call it once, after the last member.
  void Finish();

 private:
  struct Member {
    std::string name;
    int64_t size = 0;
    uint32_t crc = 0;
    // The number of the member's record in the file, or -1 if the member is no record and `crc` is
    // known.
    int record = -1;
    int64_t offset = 0;
  };

  void Begin(Member member, int64_t alignment);

  FramedFile& file_;
  int64_t start_;
  std::vector<Member> members_;
};

}  // namespace shardkeep

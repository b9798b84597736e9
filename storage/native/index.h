// Encodes and decodes index.pb, whose presence makes a folder a native checkpoint. PublishIndex
// writes the file, and OpenCheckpoint and RunFolder read it. docs/format.md is the specification.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// The newest version of the format. An index is written in version 1 unless it needs version 2.
inline constexpr uint32_t kFormatVersion = 2;
inline constexpr char kIndexName[] = "index.pb";
inline constexpr char kShardSuffix[] = ".shard";

// The index's row for one shard file. A record is in the last of its rank's files that has it.
struct ShardFile {
  int rank = 0;
  // The number in the file's name, which orders the rank's files. In version 1 of the format, it is
  // also the start of `entries`.
  int first_entry = 0;
  int64_t size = 0;
  // The size of the data, which is the offset at which the footer starts.
  int64_t data_size = 0;
  uint64_t footer_checksum = 0;
  // A range that has the entries of all the file's records.
  Range entries;
  // For a file that checkpoints may share, the id of the save that wrote it. Otherwise 0.
  uint64_t origin = 0;
  // The offset in the data from which the next save that shares the file goes on checking it.
  int64_t checked = 0;
  // What to add to the entry numbers in the footer, if keys before them have come or gone since.
  int entry_shift = 0;

  // Returns whether the two rows, of any checkpoints, stand for one file that they share.
  bool IsSharedWith(const ShardFile& other) const {
    return origin != 0 && origin == other.origin && footer_checksum == other.footer_checksum;
  }
  // Returns whether the save `save_id` has taken the file over from an earlier one.
  bool IsReusedBy(uint64_t save_id) const { return origin != 0 && origin != save_id; }
};

struct Index {
  uint64_t save_id = 0;
  // The catalog, as EncodeCatalog serializes it.
  std::string catalog;
  // The shard files, ordered by rank, then by first entry.
  std::vector<ShardFile> files;
  // The checkpoint's place in its run, if a Checkpointer saved it.
  std::optional<RunRecord> run;
  // Whether the save put a stand-in for DCP's .metadata beside the index.
  bool as_dcp = false;
};

// Returns the name of a shard file, such as "5f1c0e9a77b3d204-00001-0.shard". The index stores no
// file names, so it cannot point outside its folder.
std::string ShardName(uint64_t save_id, const ShardFile& file);

std::string EncodeIndex(const Index& index);

// Parses an index, but not the catalog in it. Returns DataLoss if the bytes are damaged, and
// Unimplemented if they need a newer release.
absl::StatusOr<Index> DecodeIndex(std::string_view bytes);

// Reads and decodes the index of `folder`. Returns NotFound if the folder has none.
absl::StatusOr<Index> ReadIndex(const Location& folder);

// Serialize and parse rows of the index, which each rank sends to rank 0 before the commit.
std::string EncodeShardFiles(const std::vector<ShardFile>& files);
absl::StatusOr<std::vector<ShardFile>> DecodeShardFiles(std::string_view bytes);

// Serialize and parse a run record, for the index or for another rank. nullopt is the empty string.
std::string EncodeRunRecord(const std::optional<RunRecord>& record);
absl::StatusOr<std::optional<RunRecord>> DecodeRunRecord(std::string_view bytes);

}  // namespace shardkeep

// index.pb, whose presence makes a folder a checkpoint. docs/format.md is the specification.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

inline constexpr uint32_t kFormatVersion = 1;
inline constexpr char kIndexName[] = "index.pb";
inline constexpr char kShardSuffix[] = ".shard";

// A file holds all that its rank wrote from `first_entry` up to the rank's next file.
struct ShardFile {
  int rank = 0;
  int first_entry = 0;
  int64_t size = 0;
  // Where the footer starts.
  int64_t data_size = 0;
  uint64_t footer_checksum = 0;
};

struct Index {
  uint64_t save_id = 0;
  // From EncodeCatalog.
  std::string catalog;
  // Ordered by rank, then by first entry.
  std::vector<ShardFile> files;
  std::optional<RunRecord> run;
  bool as_dcp = false;
};

// The index stores no file names, so it cannot point outside its folder.
std::string ShardName(uint64_t save_id, const ShardFile& file);

std::string EncodeIndex(const Index& index);

// DataLoss if the bytes are damaged, Unimplemented if they need a newer release.
absl::StatusOr<Index> DecodeIndex(std::string_view bytes);

// NotFound if the folder has no index.
absl::StatusOr<Index> ReadIndex(const Location& folder);

// For sending to another rank.
std::string EncodeShardFiles(const std::vector<ShardFile>& files);
absl::StatusOr<std::vector<ShardFile>> DecodeShardFiles(std::string_view bytes);

// No record is no bytes.
std::string EncodeRunRecord(const std::optional<RunRecord>& record);
absl::StatusOr<std::optional<RunRecord>> DecodeRunRecord(std::string_view bytes);

}  // namespace shardkeep

// Tells whether two ranks' files hold the same elements of a tensor. RankMerge uses it to tell
// replicas from copies that differ.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// A fingerprint of a tensor view, made from the CRC of its storage without reading the elements.
struct ViewFingerprint {
  ViewFingerprint() = default;
  ViewFingerprint(uint32_t storage_crc, int64_t storage_size, const StoredElements& elements);

  // Returns whether two views have the same elements, or nullopt if only reading them can tell.
  std::optional<bool> Matches(const ViewFingerprint& other) const;

  // The CRC of the whole storage, or 0 if it is not known.
  uint32_t crc = 0;
  // A string that is equal for views that take the same places in storages of the same size.
  std::string view;
  // Whether the view is all of its storage, so that a different CRC means different elements.
  bool fills_storage = false;
};

// Returns whether two shards of the same box have the same elements. Their bytes are read only if
// their CRCs cannot tell. A damaged shard counts as different and is no error, so that only a load
// that wants it fails.
absl::StatusOr<bool> HaveSameElements(ForeignReader& checkpoint, const ForeignReader::Shard& first,
                                      const ForeignReader::Shard& second);

}  // namespace shardkeep

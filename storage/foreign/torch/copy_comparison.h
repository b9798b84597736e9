// Telling whether two ranks' files have the same elements of a tensor.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// What the CRC of a storage says about a view of it.
struct ViewPrint {
  ViewPrint() = default;
  ViewPrint(uint32_t storage_crc, int64_t storage_size, const StoredElements& elements);

  // Whether two views have the same elements. Nothing if only their bytes can tell.
  std::optional<bool> Matches(const ViewPrint& other) const;

  // 0 if it is not known.
  uint32_t crc = 0;
  // Equal for views that take the same places of storages of one size.
  std::string view;
  bool fills_storage = false;
};

// For two shards of one box. It reads their bytes only if their CRCs cannot tell. A shard that is
// damaged equals no other, so that only a load that wants it fails.
absl::StatusOr<bool> HaveSameElements(ForeignReader& checkpoint, const ForeignReader::Shard& first,
                                      const ForeignReader::Shard& second);

}  // namespace shardkeep

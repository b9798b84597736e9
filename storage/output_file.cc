#include "shardkeep/storage/output_file.h"

#include <algorithm>

namespace shardkeep {

std::span<const Record> OutputFile::RecordsIn(Range bytes) const {
  const std::span<const Record> all = records();
  const auto first = std::ranges::partition_point(
      all, [&](const Record& r) { return r.offset + r.size <= bytes.start; });
  return {first, std::partition_point(first, all.end(),
                                      [&](const Record& r) { return r.offset < bytes.stop; })};
}

}  // namespace shardkeep

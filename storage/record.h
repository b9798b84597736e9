// A record: where one piece lies in a file. An OutputFile lists the records to write, a shard
// file's footer stores them, and CheckpointReader::Audit returns them.
#pragma once

#include <cstdint>

#include "shardkeep/base/checksum.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

struct Record {
  // The position of the piece's entry in the catalog.
  int entry = 0;
  // Which part of a per-rank entry the record holds: 0 is the catalog of its subtree, and k + 1 is
  // leaf k. Always 0 for other entries.
  int part = 0;
  // The piece's box in its tensor. The box has no dimensions for a plain value and for the parts of
  // a per-rank entry.
  Box box;
  // The size of the piece and its offset in the file, both in bytes.
  int64_t size = 0;
  int64_t offset = 0;
  // The hash of the record's bytes. Set only in a shard file that checkpoints may share.
  WideHash hash;
};

}  // namespace shardkeep

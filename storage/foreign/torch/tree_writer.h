// What a file of torch.save and a DCP folder have in common.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/framed_file.h"

namespace shardkeep {

struct StockLeaf {
  Path path;
  // For a tensor; otherwise -1.
  int entry = -1;
  proto::Value value;
};

// On process 0. The leaves as PyTorch expects them: an optimizer's settings become `param_groups`.
absl::StatusOr<std::vector<StockLeaf>> StockLeaves(const Contents& contents);

// Appends what torch.save would write. The key of each storage is its entry's number.
void AppendArchive(std::string_view pickle, std::vector<Record> storages, FramedFile& file);

// Takes the quoted names of the leaves that were pickled as another type.
void WarnOfChanged(const std::vector<std::string>& keys, Outputs& out);

}  // namespace shardkeep

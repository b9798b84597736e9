// Puts a state into the form that PyTorch expects, and writes torch.save archives. Shared by the
// exports LayOutTorchFile and LayOutDcp.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/framed_file.h"

namespace shardkeep {

// A leaf as stock PyTorch expects it: a tensor of the catalog, or a plain value.
struct TorchExportLeaf {
  Path path;
  // The number of the tensor's catalog entry, or -1 if the leaf is the plain `value`.
  int entry = -1;
  proto::Value value;
};

// Returns the leaves as PyTorch expects them: an optimizer's settings become `param_groups`. Fails
// if a value is opaque (a placeholder for an object that cannot be loaded), or is an object made of
// tensors. Call it only on process 0, which has the plain values.
absl::StatusOr<std::vector<TorchExportLeaf>> StockLeaves(const Contents& contents);

// Appends a zip archive as torch.save would write it, with this pickle and these storages. The
// pickle must use the number of each record's entry as the key of its storage.
void AppendArchive(std::string_view pickle, std::vector<Record> storages, FramedFile& file);

// Adds a warning that some leaves were pickled as another type than their own. `keys` has their
// quoted names. Does nothing if `keys` is empty.
void WarnOfChanged(const std::vector<std::string>& keys, Outputs& out);

}  // namespace shardkeep

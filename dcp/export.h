// Writing other tools' formats, from a live state or from any checkpoint.
//
// Export and Convert are collective, with the errors and the rules of the calls in checkpoint.h.
// They stream: memory does not grow with the size of the tensors. Each file has one rank as its
// writer, and the ranks write their files at the same time.
//
// The result is durable after success, and appears only when it is complete. After an error or a
// crash, the path holds what it held before or, if the failure came while publishing, the result.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/storage/assets.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

enum class Format : uint8_t {
  // Shardkeep's own. For Convert only.
  kNative,
  // One file of tensors under their dotted names. Plain values are left out, with a warning.
  kSafetensors,
  // A folder for from_pretrained: such files, their index, and the assets.
  kHuggingFace,
  // One file of torch.save.
  kTorch,
  // A folder of torch.distributed.checkpoint.
  kDcp,
};

// "native", "safetensors", "hf", "torch" or "dcp".
std::string ToString(Format format);
std::optional<Format> FormatNamed(std::string_view name);

struct ExportOptions {
  // By default kSafetensors for a path that ends in .safetensors, and kTorch for .pt, .pth or .bin.
  // For any other, kHuggingFace in Export and kNative in Convert.
  std::optional<Format> format;

  // These four are as in LoadOptions. For kHuggingFace, the prefix is by default the one part that
  // is obviously the model; if there are several, the error lists them. "" takes everything.
  std::optional<std::string> prefix;
  std::vector<std::pair<std::string, std::string>> rename;
  std::vector<std::string> parts;
  std::vector<std::string> drop;
  // One of float16, bfloat16, float32 and float64, to which tensors of the other three are cast.
  // An optimizer's `step` is not. A number that is too large for the type is an error.
  std::optional<DType> dtype;

  // For kHuggingFace and kNative: another file is started rather than pass this size, which is by
  // default 5 GB and 16 GiB. A tensor or a shard is never split.
  std::optional<int64_t> max_file_size;
  // For kHuggingFace: rank 0's are added to those that the source has, and win over them.
  Assets assets;
  // For Convert to kNative or kDcp: the number of ranks that the result is laid out for. By default
  // the source's. Sharded tensors stay sharded along their dimension and whole ones stay whole,
  // except that those of other tools' single files are sharded by rows.
  std::optional<int> world_size;

  // Replace what is at the path, in one step. A folder keeps what is no part of a checkpoint.
  // Unimplemented for another tool's folder, if the store cannot swap two folders.
  bool overwrite = false;
  // For Export, as for a save.
  ReplicaCheck replica_check = ReplicaCheck::kWhole;
  bool fail_on_differing = false;
  // Only kNative, for the same world size, can hold copies that differ.
  OnDiffering on_differing = OnDiffering::kError;
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// Writes the ranks' states. Tensors must not change during the call. They pass between ranks, so
// what transfer.h says of transfers applies.
absl::StatusOr<SaveReport> Export(const State& state, const Location& destination,
                                  const ExportOptions& options = {});

// Writes what `source`, any path that Load takes, holds. Every rank must see both paths.
absl::StatusOr<SaveReport> Convert(const Location& source, const Location& destination,
                                   const ExportOptions& options = {});

}  // namespace shardkeep

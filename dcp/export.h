// Writing other tools' formats, from a live state or from any checkpoint. C++ trainers, the
// Checkpointer, the `shardkeep convert` command and the Python package call these functions.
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
  // Shardkeep's own format. For Convert only.
  kNative,
  // One safetensors file, with tensors under their dotted names. Plain values are left out, with a
  // warning.
  kSafetensors,
  // A folder for transformers' from_pretrained: safetensors files, their index, and the assets.
  kHuggingFace,
  // One file in the format of torch.save.
  kTorch,
  // A folder in the format of torch.distributed.checkpoint.
  kDcp,
};

// Returns "native", "safetensors", "hf", "torch" or "dcp".
std::string ToString(Format format);
// Returns the format for which ToString gives `name`, or nullopt if there is none.
std::optional<Format> FormatNamed(std::string_view name);

struct ExportOptions {
  // The format to write. By default kSafetensors for a path that ends in .safetensors, and kTorch
  // for .pt, .pth or .bin. For any other path, kHuggingFace in Export and kNative in Convert.
  std::optional<Format> format;

  // `prefix`, `rename`, `parts` and `drop` choose and name what is written, as they do in
  // LoadOptions. For kHuggingFace, the default prefix is the one part of the state that is
  // obviously the model; if there are several, the error lists them. A prefix of "" takes
  // everything.
  std::optional<std::string> prefix;
  std::vector<std::pair<std::string, std::string>> rename;
  std::vector<std::string> parts;
  std::vector<std::string> drop;
  // The dtype to cast to: float16, bfloat16, float32 or float64. Tensors of the other three types
  // are cast, except for an optimizer's `step`. A number that is too large for the type is an
  // error.
  std::optional<DType> dtype;

  // For kHuggingFace and kNative: the size in bytes that a file should not pass, by default 5 GB
  // and 16 GiB respectively. Another file is started instead, but a tensor or a shard is never
  // split.
  std::optional<int64_t> max_file_size;
  // For kHuggingFace: files such as a config and a tokenizer. Rank 0's assets are added to those
  // that the source has, and replace any of the same name.
  Assets assets;
  // For Convert to kNative or kDcp: the number of ranks that the result is laid out for. By default
  // the source's. Sharded tensors stay sharded along their dimension and whole ones stay whole,
  // except that those of other tools' single files are sharded by rows.
  std::optional<int> world_size;

  // Replace what is at the path, in one step. A folder keeps the files that are no part of a
  // checkpoint, such as a README. Replacing a folder in another tool's format is Unimplemented if
  // the store cannot swap two folders.
  bool overwrite = false;
  // For Export: `replica_check` and `fail_on_differing` mean what they mean in SaveOptions.
  ReplicaCheck replica_check = ReplicaCheck::kWhole;
  bool fail_on_differing = false;
  // What to write for a tensor whose copies differ between ranks. Only kNative, for the same world
  // size, can hold all the copies.
  OnDiffering on_differing = OnDiffering::kError;
  // The ranks that take part. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// Collective. Writes the ranks' states to `destination` in another tool's format. Tensors must not
// change during the call. They pass between ranks, so the rules at the top of transfer.h apply.
absl::StatusOr<SaveReport> Export(const State& state, const Location& destination,
                                  const ExportOptions& options = {});

// Collective. Writes the checkpoint at `source`, which is any path that Load takes, to
// `destination`. Every rank must see both paths.
absl::StatusOr<SaveReport> Convert(const Location& source, const Location& destination,
                                   const ExportOptions& options = {});

}  // namespace shardkeep

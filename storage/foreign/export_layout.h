// Lays out the files of an export to another tool's format. dcp/export/exporter.cc calls one of the
// four LayOut functions on every rank.
//
// Nothing here reads or writes a file. Every process derives its own files from the same catalog,
// as OutputFiles, and the engine fills in their records. A "process" is a rank of the exporting
// job. The catalog's ranks are those that the export is sharded for, and their number may differ.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/storage/assets.h"
#include "shardkeep/storage/output_file.h"

namespace shardkeep {

// The file name that an export of a single file has in its draft folder. The commit moves that file
// to the name that the user gave.
inline constexpr char kOnlyFile[] = "export";
inline constexpr char kConfigName[] = "config.json";
inline constexpr char kAdapterConfigName[] = "adapter_config.json";

// What an export is to contain, and which process is laying it out.
struct Contents {
  // The tensors and plain values to export. Each entry has exactly one copy.
  const Catalog& catalog;
  // The plain values as serialized Value messages, by entry number. Only process 0 has them.
  std::vector<std::string> values;
  // The files to put beside the weights of a Hugging Face folder. Process 0 writes them, and the
  // other processes need only the configs.
  Assets assets;
  // The most bytes of tensors in one file of a Hugging Face folder. A larger tensor is not split.
  int64_t max_file_size = 0;
  // This process's number, and how many processes share the export.
  int process = 0;
  int processes = 1;
  // Whether from_pretrained is known to tie all the tensors that the catalog ties. If false,
  // `tie_word_embeddings` in config.json decides whether tied tensors are stored once.
  bool loader_makes_ties = false;
  // Whether the tensors are a published peft adapter.
  bool is_adapter = false;
};

// The result of laying out an export on one process.
struct Outputs {
  // The files that this process is to write.
  OutputFiles files;
  // Warnings for the user. Only those of process 0 are reported.
  std::vector<std::string> warnings;
};

// Lays out one safetensors file, which process 0 writes. Tied tensors are stored under each name,
// since the format has no aliases.
absl::Status LayOutSafetensors(const Contents& contents, Outputs& out);
// Lays out a Hugging Face folder. The files of weights are dealt to the processes in turn, and
// process 0 writes the index and the assets. Tied tensors are stored once, unless the loader would
// not tie them again. An adapter is one file, under the name that peft gives it.
absl::Status LayOutHuggingFace(const Contents& contents, Outputs& out);
// Lays out one file in the format of torch.save, which process 0 writes.
absl::Status LayOutTorchFile(const Contents& contents, Outputs& out);
// Lays out a folder of torch.distributed.checkpoint (DCP). Each rank of the catalog gets a data
// file with the pieces that it writes. The files are dealt to the processes in turn, and process 0
// writes .metadata.
absl::Status LayOutDcp(const Contents& contents, Outputs& out);

// Helpers for the implementations of the four LayOut functions.

// Returns a record that covers the whole of a tensor entry. Its offset is not set.
inline Record WholeOf(const Catalog& catalog, int entry) {
  const Entry& tensor = catalog.entries[entry];
  return {entry, 0, Box::Whole(tensor.shape), tensor.bytes()};
}

// Returns the error for two paths with the same dotted name, such as {"a.b"} and {"a", "b"}.
inline absl::Status Clash(const std::string& name) {
  return absl::InvalidArgumentError("keys that are nested differently would both be named " +
                                    Quoted(name) + ". Rename one");
}

}  // namespace shardkeep

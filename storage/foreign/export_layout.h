// Laying out the files of other tools' formats. Nothing here reads or writes: every process derives
// its own files from the same catalog, and the engine fills in their records.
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

// The name in its draft of an export that is one file.
inline constexpr char kOnlyFile[] = "export";
inline constexpr char kConfigName[] = "config.json";
inline constexpr char kAdapterConfigName[] = "adapter_config.json";

struct Contents {
  // Tensors and plain values, with one copy each.
  const Catalog& catalog;
  // On process 0: serialized Value messages, by entry.
  std::vector<std::string> values;
  // Other processes need only the configs.
  Assets assets;
  int64_t max_file_size = 0;
  int process = 0;
  int processes = 1;
  // Whether from_pretrained is known to make all the catalog's ties. Otherwise the config decides.
  bool loader_makes_ties = false;
  // Whether the tensors are a published peft adapter.
  bool is_adapter = false;
};

struct Outputs {
  // This process's.
  OutputFiles files;
  // On process 0.
  std::vector<std::string> warnings;
};

// Process 0 writes it. Tied tensors are stored under each name, since the format has no aliases.
absl::Status LayOutSafetensors(const Contents& contents, Outputs& out);
// The processes take the files of weights in turn. Tied tensors are stored once. An adapter is
// one file, under peft's name.
absl::Status LayOutHuggingFace(const Contents& contents, Outputs& out);
// Process 0 writes it.
absl::Status LayOutTorchFile(const Contents& contents, Outputs& out);
// A file for each rank of the catalog, with what that rank writes. The processes take them in turn.
absl::Status LayOutDcp(const Contents& contents, Outputs& out);

// The rest is for those four.

inline Record WholeOf(const Catalog& catalog, int entry) {
  const Entry& tensor = catalog.entries[entry];
  return {entry, 0, Box::Whole(tensor.shape), tensor.bytes()};
}

inline absl::Status Clash(const std::string& name) {
  return absl::InvalidArgumentError("keys that are nested differently would both be named " +
                                    Quoted(name) + ". Rename one");
}

}  // namespace shardkeep

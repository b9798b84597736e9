// What `inspect` shows of a checkpoint.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep::cli {

struct Listing {
  // Reads the small plain values, and nothing else of the data.
  static Listing Of(CheckpointReader& checkpoint);

  const CheckpointReader& checkpoint;
  // By entry. Empty for a value that is large or could not be read.
  std::vector<std::optional<State>> values;
  // Why some value could not be read.
  absl::Status trouble;
};

// "native checkpoint of 4 ranks: 120 tensors (1.2 GiB), 3 values, in 4 files (1.2 GiB)".
std::string Headline(const CheckpointReader& checkpoint);

// How an entry is stored: "Shard(0) x 4", "rank 2", "tied to a.b", or the name of its file.
std::string Placing(const CheckpointReader& checkpoint, int entry);

std::string ListingAsTree(const Listing& listing, const std::string& path);

std::string ListingAsJson(const Listing& listing);
std::string PiecesAsJson(const CheckpointReader& checkpoint, int entry);

// Whether the "rank" that holds an entry is only the position of its file.
bool IsPlacedByFile(const CheckpointReader& checkpoint, const Entry& entry);

}  // namespace shardkeep::cli

// Formats the contents of a checkpoint as text. RunInspect prints these listings, and
// RunConvert prints the headline of what it wrote.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/dcp/tools/inspection.h"

namespace shardkeep::cli {

// A checkpoint together with those of its plain values that are small enough to show.
struct Listing {
  // Reads the listed plain values of up to 64 KiB, and no other data. `inspection` must outlive
  // the result.
  static Listing Of(const Inspection& inspection);

  const Inspection& inspection;
  const CheckpointReader& checkpoint;
  // The plain value of each catalog entry, by the entry's number. Empty for a tensor, a per-rank
  // entry, and a value that is too large or could not be read.
  std::vector<std::optional<State>> values;
  // The first error in reading the values, or OK. The rest of the listing can still be printed.
  absl::Status local_error;
};

// Returns a summary in one line, such as "checkpoint of 4 ranks, 120 tensors (1.2 GiB) and 3 values
// in 4 files (1.2 GiB)".
std::string Headline(const CheckpointReader& checkpoint);

// Returns a few words on how an entry is stored: "Shard(0) x 4", "rank 2", "tied to a.b", or the
// name of its file.
std::string Placing(const CheckpointReader& checkpoint, int entry);

// Returns statistics in one line, such as "min -1  max 2  mean 0.5  norm 2.236  3 NaN".
std::string Describe(const Stats& stats);

// Returns the output of `inspect`: `path` and the headline, and then the tree of keys.
std::string ListingAsTree(const Listing& listing, const std::string& path,
                          const InspectScope& scope);

// Returns whether the "rank" that the catalog gives for an entry is only the position of its file,
// as in a Hugging Face folder. The listing then shows the file's name in place of a rank.
bool IsPlacedByFile(const CheckpointReader& checkpoint, const Entry& entry);

}  // namespace shardkeep::cli

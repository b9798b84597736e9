// The JSON that the subcommands print with --json. docs/command-line.md lists the fields.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/cli/listing.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/storage/run.h"

namespace shardkeep::cli {

std::string AsJson(const Listing& listing);
// Returns the output of `inspect --map --json`: the rank and box of every piece of a tensor entry.
std::string PiecesAsJson(const CheckpointReader& checkpoint, int entry);
std::string AsJson(const std::vector<CheckpointInfo>& checkpoints);
std::string AsJson(const VerifyReport& report);
std::string AsJson(const DiffReport& report);
std::string AsJson(const CopyReport& report);

}  // namespace shardkeep::cli

// Opening a checkpoint on every rank, and coping with its being replaced meanwhile.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

struct Checkpoints : std::vector<std::unique_ptr<CheckpointReader>> {
  // Otherwise they are null on all ranks but rank 0.
  bool shared = true;
};

// Which ranks must see a checkpoint.
enum class Viewers : uint8_t { kAll, kRank0, kAllOrRank0 };

// A collective call that reads checkpoints.
struct ReadingCall {
  std::string call;
  std::vector<Location> locations;
  // As for Operation::Agree.
  NamedValues terms;
  Viewers viewers = Viewers::kAll;
  // Whether the caller has chosen the locations from their runs. Otherwise rank 0 does that.
  bool chosen = false;

  // Runs `body` as an operation, with the same checkpoints open on every viewer. If it finds damage
  // because one was replaced, all ranks start over.
  absl::Status Run(const std::shared_ptr<Communicator>& comm, const RunOptions& options,
                   absl::FunctionRef<absl::Status(Operation&, Checkpoints&)> body) const;
};

// After the last read of another tool's files: checks that they have not been rewritten meanwhile,
// and the CRC of each storage that the job has read whole. It is collective if `shared`, and
// otherwise for the one rank that has the checkpoint open.
absl::Status ConfirmReads(Operation& operation, CheckpointReader& checkpoint, bool shared);

// Aborted in place of a failed read if `location` now holds another checkpoint; otherwise `status`.
absl::Status ExplainDamage(const CheckpointReader& checkpoint, const Location& location,
                           absl::Status status);

}  // namespace shardkeep

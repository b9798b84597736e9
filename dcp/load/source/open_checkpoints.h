// Opens a checkpoint on every rank, and copes with the checkpoint being replaced while it is read.
// Load, Read, Convert, Verify and Diff each run as a ReadingCall.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// The open checkpoints of a ReadingCall, one for each of its locations.
struct Checkpoints : std::vector<std::unique_ptr<CheckpointReader>> {
  // Whether every rank has the checkpoints open. If false, the pointers are null on all ranks but
  // rank 0.
  bool shared = true;
};

// Which ranks must see a checkpoint. With kRank0 the other ranks do not look. With kAllOrRank0
// every rank looks, and rank 0 reads for all if some rank finds nothing.
enum class Viewers : uint8_t { kAll, kRank0, kAllOrRank0 };

// A collective call that reads checkpoints.
struct ReadingCall {
  // The name of the public call, such as "Load".
  std::string call;
  std::vector<Location> locations;
  // The options that must be equal on all ranks, as terms for Operation::Agree. Run adds the paths.
  NamedValues terms;
  Viewers viewers = Viewers::kAll;
  // Whether the locations are checkpoints that the caller has already picked. If false, a location
  // may be a run folder, and rank 0 picks the run's newest checkpoint.
  bool chosen = false;

  // Collective. Waits for the last background save, opens the same checkpoints on the ranks that
  // `viewers` names, and runs `body` as an operation. If a checkpoint is replaced meanwhile, all
  // ranks start over, so `body` may run up to four times. A null `comm` means the default
  // communicator.
  absl::Status Run(const std::shared_ptr<Communicator>& comm, const RunOptions& options,
                   absl::FunctionRef<absl::Status(Operation&, Checkpoints&)> body) const;
};

// Checks, after the last read of a foreign checkpoint, that its files have not been rewritten
// meanwhile, and checks the CRC of each torch.save storage that the job has read whole. Does
// nothing if the files have block checksums. The call is collective if `shared` is true, and is
// otherwise for the one rank that has the checkpoint open.
absl::Status ConfirmReads(Operation& operation, CheckpointReader& checkpoint, bool shared);

// Tells damage from an overwrite. Returns Aborted if `status` is DataLoss or Unavailable and
// `location` holds another checkpoint than `checkpoint` by now. Otherwise returns `status`.
absl::Status ExplainDamage(const CheckpointReader& checkpoint, const Location& location,
                           absl::Status status);

}  // namespace shardkeep

#include "shardkeep/dcp/load/source/open_checkpoints.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr int kAttempts = 4;

using proto::Sighting;
using proto::SightingVerdict;

absl::Status NotTheSame(const Location& location, int64_t rank) {
  return absl::AbortedError(
      absl::StrCat("ranks 0 and ", rank, " do not see the same checkpoint at ",
                   Quoted(location.path()), ": it is being replaced, or the path is not shared"));
}

absl::StatusOr<uint64_t> HashFiles(CheckpointReader& checkpoint, Workers& workers) {
  std::vector<Extent> parts;
  for (int file = 0; const CheckpointReader::File& stored : checkpoint.summary().stored_files()) {
    for (int64_t at = 0; at < stored.size; at += kBufferSize) {
      parts.push_back({file, at, std::min(kBufferSize, stored.size - at)});
    }
    ++file;
  }
  std::vector<uint64_t> hashes(parts.size());
  SK_RETURN_IF_ERROR(workers.ForEach(std::ssize(parts), 1, [&](int64_t i) {
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> file, checkpoint.Handle(parts[i].file));
    const Buffer buffer;
    SK_RETURN_IF_ERROR(file->ReadAt(parts[i].offset, buffer.first(parts[i].size), Caching::kUse));
    hashes[i] = Checksum(buffer.first(parts[i].size));
    return absl::OkStatus();
  }));
  return Checksum(std::as_bytes(std::span(hashes)));
}

// Opens one location on the ranks, and makes sure that they have the same checkpoint.
class Opening {
 public:
  // If the ranks have not opened the very same files, the files are compared whole only in the
  // `last_attempt`. Until then, a replacement under way is likelier than a copy on each node.
  Opening(Operation& operation, const ReadingCall& reading, const Location& location,
          bool last_attempt)
      : operation_(operation),
        reading_(reading),
        location_(location),
        last_attempt_(last_attempt) {}

  absl::Status AddTo(Checkpoints& checkpoints) {
    using enum IfRun;
    const bool leads = operation_.rank() == 0;
    if (leads || reading_.viewers != Viewers::kRank0) {
      SK_RETURN_IF_ERROR(Open(location_, reading_.chosen ? kIgnore
                                         : leads         ? kOpenNewest
                                                         : kRefuse));
    }
    SK_ASSIGN_OR_RETURN(SightingVerdict verdict, Compare(!reading_.chosen));
    if (verdict.next() == SightingVerdict::LOOK_AGAIN) {
      if (!leads) {
        SK_RETURN_IF_ERROR(verdict.member().empty()
                               ? Open(location_, kOpenNewest)
                               : Open(location_.At(verdict.member()), kIgnore));
      }
      SK_ASSIGN_OR_RETURN(verdict, Compare(false));
    }
    if (verdict.next() == SightingVerdict::COMPARE_WHOLE) SK_RETURN_IF_ERROR(CompareWhole(verdict));
    checkpoints.shared = verdict.next() != SightingVerdict::ONLY_RANK0;
    checkpoints.push_back(checkpoints.shared || leads ? *std::move(opened_) : nullptr);
    return absl::OkStatus();
  }

 private:
  absl::Status Open(const Location& location, IfRun if_run) {
    return operation_.Work([&] {
      opened_ = OpenCheckpoint(location, if_run);
      return IgnoreAbsence(opened_.status());
    });
  }

  absl::StatusOr<SightingVerdict> Compare(bool may_look_again) {
    Sighting own;
    if (opened_.ok()) {
      own.set_found(true);
      own.set_id((*opened_)->summary().id);
      own.set_stamp((*opened_)->summary().stamp);
    }
    return operation_.Round<SightingVerdict>(
        own, [&](const auto& seen) { return Judge(seen, may_look_again); });
  }

  // Decides on rank 0, from what each rank has `seen`, what the ranks do next. Callers start afresh
  // on NotFound, so that error is returned only if no rank sees a checkpoint.
  absl::StatusOr<SightingVerdict> Judge(const std::vector<Sighting>& seen,
                                        bool may_look_again) const {
    const Viewers viewers = reading_.viewers;
    SightingVerdict verdict;
    if (opened_.ok()) verdict.set_member((*opened_)->summary().member);
    if (may_look_again && viewers != Viewers::kRank0 && seen.size() > 1 &&
        (!opened_.ok() || !verdict.member().empty())) {
      verdict.set_next(SightingVerdict::LOOK_AGAIN);
      return verdict;
    }
    const auto differs = [&](const Sighting& one) {
      return one.found() != seen[0].found() || one.id() != seen[0].id();
    };
    // Rank 0 speaks for ranks that see nothing, but not for one that sees something else.
    const auto agrees = [&](const Sighting& one) { return !one.found() || !differs(one); };
    if (viewers != Viewers::kAll && opened_.ok() && std::ranges::all_of(seen, agrees) &&
        (viewers == Viewers::kRank0 || !std::ranges::all_of(seen, &Sighting::found))) {
      verdict.set_next(SightingVerdict::ONLY_RANK0);
      return verdict;
    }
    if (const auto other = std::ranges::find_if(seen, differs); other != seen.end()) {
      return NotTheSame(location_, other - seen.begin());
    }
    if (!opened_.ok()) return opened_.status();
    std::set<uint64_t> stamps;
    for (int rank = 0; rank < std::ssize(seen); ++rank) {
      if (stamps.insert(seen[rank].stamp()).second) verdict.add_readers(rank);
    }
    if (stamps.size() == 1) return verdict;
    if (!last_attempt_) return NotTheSame(location_, verdict.readers(1));
    verdict.set_next(SightingVerdict::COMPARE_WHOLE);
    return verdict;
  }

  // Collective. Checks that all copies of the files have the same contents. One rank hashes each
  // copy.
  absl::Status CompareWhole(const SightingVerdict& verdict) {
    uint64_t hash = 0;
    if (std::ranges::binary_search(verdict.readers(), operation_.rank())) {
      const auto hash_files = [&] { return HashFiles(**opened_, operation_.workers()); };
      SK_ASSIGN_OR_RETURN(hash, operation_.WorkWithResult(hash_files));
    }
    return operation_.Report(static_cast<int64_t>(hash), [&](const std::vector<int64_t>& hashes) {
      for (const int rank : verdict.readers()) {
        if (hashes[rank] != hashes[0]) return NotTheSame(location_, rank);
      }
      return absl::OkStatus();
    });
  }

  Operation& operation_;
  const ReadingCall& reading_;
  const Location& location_;
  const bool last_attempt_;
  absl::StatusOr<std::unique_ptr<CheckpointReader>> opened_ = absl::NotFoundError("");
};

}  // namespace

absl::Status ConfirmReads(Operation& operation, CheckpointReader& checkpoint, bool shared) {
  if (checkpoint.summary().has_checksums) return absl::OkStatus();
  std::string open_runs;
  SK_RETURN_IF_ERROR(operation.Work([&]() -> absl::Status {
    SK_RETURN_IF_ERROR(checkpoint.CheckUnchanged());
    SK_ASSIGN_OR_RETURN(open_runs, checkpoint.crcs().SettleOwn(checkpoint));
    return shared ? absl::OkStatus() : CrcLedger::Settle(checkpoint, {open_runs});
  }));
  if (!shared || !checkpoint.summary().has_crcs) return absl::OkStatus();
  return operation.Report(open_runs,
                          [&](const auto& all) { return CrcLedger::Settle(checkpoint, all); });
}

absl::Status ExplainDamage(const CheckpointReader& checkpoint, const Location& location,
                           absl::Status status) {
  // On NFS, a file that another client has removed is "stale" rather than absent.
  if (!absl::IsDataLoss(status) && !absl::IsUnavailable(status)) return status;
  const auto current = OpenCheckpoint(location);
  if (!current.ok() || (*current)->summary().id == checkpoint.summary().id) return status;
  return Replaced(location.path());
}

absl::Status ReadingCall::Run(
    const std::shared_ptr<Communicator>& comm, const RunOptions& options,
    absl::FunctionRef<absl::Status(Operation&, Checkpoints&)> body) const {
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<Communicator> ranks, OrDefault(comm));
  // If the last background save has failed, the next save reports that, and this call does not.
  SK_RETURN_IF_ERROR(AwaitLastSave(*ranks));
  Checkpoints checkpoints;
  int attempts = 0;
  const auto attempt = [&](Operation& operation) -> absl::Status {
    auto all_terms = terms;
    for (const Location& location : locations) {
      std::string& path = all_terms.emplace_back("the path", "").second;
      if (viewers == Viewers::kRank0) continue;
      SK_ASSIGN_OR_RETURN(path, location.Spelling());
    }
    SK_RETURN_IF_ERROR(operation.Agree(call, all_terms));
    checkpoints.clear();
    for (const Location& location : locations) {
      if (location.Validate().ok()) operation.workers().WillRead(location.store());
      SK_RETURN_IF_ERROR(
          Opening(operation, *this, location, attempts == kAttempts).AddTo(checkpoints));
    }

    absl::Status status = body(operation, checkpoints);
    for (size_t i = 0; i < locations.size(); ++i) {
      if (checkpoints[i] == nullptr) continue;
      status = ExplainDamage(*checkpoints[i], locations[i], std::move(status));
    }
    return status;
  };
  // Every rank has the same outcome of an attempt, so all go on or all stop.
  absl::Status status = absl::AbortedError("");
  while (absl::IsAborted(status) && attempts++ < kAttempts) {
    status = Operation::Run(ranks, options, attempt);
    // A conversion that has lost its destination to another job must not start over, because it
    // would undo that job's write in turn.
    if (HasTag(status, kRivalTag)) break;
  }
  return status;
}

}  // namespace shardkeep

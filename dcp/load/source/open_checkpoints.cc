#include "shardkeep/dcp/load/source/open_checkpoints.h"

#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/run/open_checkpoint.h"

namespace shardkeep {
namespace {

constexpr int kAttempts = 4;

// Rank 0's answers to what the ranks see. The last two are followed by more.
constexpr char kAgreed = '=';
constexpr char kOnlyRank0 = '0';
constexpr char kLookAgain = '>';
constexpr char kCompareWhole = '?';

using Payloads = std::vector<std::string>;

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
  // Files that are not the very same on all ranks are compared whole only in the `last_attempt`.
  // Until then they are more likely being replaced than copies on each node.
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
    SK_ASSIGN_OR_RETURN(std::string answer, Compare(!reading_.chosen));
    if (answer[0] == kLookAgain) {
      const std::string member = answer.substr(1);
      if (!leads) {
        SK_RETURN_IF_ERROR(member.empty() ? Open(location_, kOpenNewest)
                                          : Open(location_.At(member), kIgnore));
      }
      SK_ASSIGN_OR_RETURN(answer, Compare(false));
    }
    if (answer[0] == kCompareWhole) SK_RETURN_IF_ERROR(CompareWhole(answer.substr(1)));
    checkpoints.shared = answer[0] != kOnlyRank0;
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

  // A rank sends its checkpoint's id and stamp, or nothing.
  absl::StatusOr<std::string> Compare(bool may_look_again) {
    std::string own;
    if (opened_.ok()) {
      AppendFixed64((*opened_)->summary().id, own);
      AppendFixed64((*opened_)->summary().stamp, own);
    }
    return operation_.Round(own, [&](const Payloads& seen) { return Judge(seen, may_look_again); });
  }

  // Callers start afresh on NotFound, so that is the answer only if no rank sees a checkpoint.
  absl::StatusOr<std::string> Judge(const Payloads& seen, bool may_look_again) const {
    const Viewers viewers = reading_.viewers;
    if (may_look_again && viewers != Viewers::kRank0 && seen.size() > 1) {
      if (!opened_.ok()) return std::string{kLookAgain};
      const std::string& member = (*opened_)->summary().member;
      if (!member.empty()) return kLookAgain + member;
    }
    const auto differs = [&](const std::string& one) {
      return one.substr(0, 8) != seen[0].substr(0, 8);
    };
    // Rank 0 speaks for ranks that see nothing, but not for one that sees something else.
    const auto agrees = [&](const std::string& one) { return one.empty() || !differs(one); };
    if (viewers != Viewers::kAll && opened_.ok() && std::ranges::all_of(seen, agrees) &&
        (viewers == Viewers::kRank0 || std::ranges::count(seen, "") > 0)) {
      return std::string{kOnlyRank0};
    }
    if (const auto other = std::ranges::find_if(seen, differs); other != seen.end()) {
      return NotTheSame(location_, other - seen.begin());
    }
    if (!opened_.ok()) return opened_.status();
    std::set<std::string> stamps;
    std::vector<int64_t> first_holders;
    for (int64_t rank = 0; rank < std::ssize(seen); ++rank) {
      if (stamps.insert(seen[rank]).second) first_holders.push_back(rank);
    }
    if (stamps.size() == 1) return std::string{kAgreed};
    if (!last_attempt_) return NotTheSame(location_, first_holders[1]);
    return kCompareWhole + PackNumbers(first_holders);
  }

  // One rank reads each copy of the files.
  absl::Status CompareWhole(const std::string& packed) {
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> readers, UnpackNumbers(packed));
    std::string own;
    if (std::ranges::binary_search(readers, operation_.rank())) {
      SK_RETURN_IF_ERROR(operation_.Work([&]() -> absl::Status {
        SK_ASSIGN_OR_RETURN(const uint64_t hash, HashFiles(**opened_, operation_.workers()));
        AppendFixed64(hash, own);
        return absl::OkStatus();
      }));
    }
    const auto compare = [&](const Payloads& hashes) -> absl::StatusOr<std::string> {
      for (const int64_t rank : readers) {
        if (hashes[rank] != hashes[0]) return NotTheSame(location_, rank);
      }
      return "";
    };
    return operation_.Round(own, compare).status();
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
  std::vector<int64_t> open_runs;
  SK_RETURN_IF_ERROR(operation.Work([&]() -> absl::Status {
    SK_RETURN_IF_ERROR(checkpoint.CheckUnchanged());
    SK_ASSIGN_OR_RETURN(open_runs, checkpoint.crcs().SettleOwn(checkpoint));
    return shared ? absl::OkStatus() : CrcLedger::Settle(checkpoint, open_runs);
  }));
  if (!shared || !checkpoint.summary().has_crcs) return absl::OkStatus();
  const auto settle = [&](const Payloads& of_ranks) -> absl::StatusOr<std::string> {
    std::vector<int64_t> all;
    for (const std::string& packed : of_ranks) {
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> runs, UnpackNumbers(packed));
      all.insert(all.end(), runs.begin(), runs.end());
    }
    SK_RETURN_IF_ERROR(CrcLedger::Settle(checkpoint, all));
    return "";
  };
  return operation.Round(PackNumbers(open_runs), settle).status();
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
  // Its failure is for the next save to report.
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
    // A conversion that started over would fence its rival in turn.
    if (absl::StrContains(status.message(), kRivalHint)) break;
  }
  return status;
}

}  // namespace shardkeep

#include "shardkeep/storage/crc_ledger.h"

#include <algorithm>
#include <tuple>

#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {

void CrcLedger::Expect(const Storage& storage) {
  const std::scoped_lock lock(mutex_);
  if (storage.bytes.size() > 0) expected_.try_emplace({storage.file, storage.bytes.stop}, storage);
}

void CrcLedger::Note(int file, int64_t offset, std::span<const std::byte> data) {
  const Range bytes{offset, offset + std::ssize(data)};
  std::unique_lock lock(mutex_);
  const auto found = expected_.lower_bound({file, bytes.stop});
  if (data.empty() || found == expected_.end()) return;
  const Storage storage = found->second;
  if (storage.file != file || storage.bytes.start > offset) return;
  lock.unlock();
  const uint32_t crc = Crc32(0, data);
  lock.lock();
  runs_.push_back({storage, bytes, crc});
}

void CrcLedger::NoteUse(const Storage& storage, Range bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes.size() > 0) runs_.push_back({storage, bytes});
}

std::vector<CrcLedger::Runs> CrcLedger::Join(Runs runs) {
  const auto storage_of = [](const Run& run) {
    return std::tuple(run.storage.file, run.storage.bytes.start, run.storage.bytes.stop);
  };
  std::ranges::sort(runs, {}, [&](const Run& run) {
    return std::tuple(storage_of(run), run.bytes.start, -run.bytes.stop, -run.crc);
  });
  std::vector<Runs> joined;
  for (const Run& run : runs) {
    if (joined.empty() || storage_of(joined.back()[0]) != storage_of(run)) {
      joined.push_back({run});
      continue;
    }
    Run& last = joined.back().back();
    if (run.bytes.stop <= last.bytes.stop) continue;
    if (run.bytes.start == last.bytes.stop && last.crc >= 0 && run.crc >= 0) {
      last.crc = JoinCrcs(static_cast<uint32_t>(last.crc), static_cast<uint32_t>(run.crc),
                          run.bytes.size());
      last.bytes.stop = run.bytes.stop;
    } else {
      joined.back().push_back(run);
    }
  }
  return joined;
}

absl::Status CrcLedger::Check(CheckpointReader& checkpoint, const Runs& runs) {
  const Storage& storage = runs[0].storage;
  int64_t reached = storage.bytes.start;
  for (const Run& run : runs) {
    if (run.bytes.start > reached) return absl::OkStatus();
    reached = run.bytes.stop;
  }
  if (reached < storage.bytes.stop) return absl::OkStatus();

  const auto read = [&](Range bytes) -> absl::StatusOr<uint32_t> {
    if (bytes.size() == 0) return 0;
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> file, checkpoint.Handle(storage.file));
    return Crc32Of(*file, bytes.start, bytes.size());
  };
  uint32_t crc = 0;
  reached = storage.bytes.start;
  for (const Run& run : runs) {
    // Runs overlap where ranks want columns of a tensor. Of the overlap and the rest of the run,
    // the shorter is read again.
    const Range overlap{run.bytes.start, reached};
    const Range rest{reached, run.bytes.stop};
    const bool reads_overlap = run.crc >= 0 && overlap.size() < rest.size();
    SK_ASSIGN_OR_RETURN(uint32_t part, read(reads_overlap ? overlap : rest));
    // Joining CRCs is an exclusive or, so joining the overlap's CRC once more takes it away.
    if (reads_overlap) part = JoinCrcs(part, static_cast<uint32_t>(run.crc), rest.size());
    crc = JoinCrcs(crc, part, rest.size());
    reached = run.bytes.stop;
  }
  if (crc == storage.crc) return absl::OkStatus();
  const Path& key = checkpoint.catalog().entries.at(storage.entry).path;
  return checkpoint.Blame(storage.file,
                          absl::DataLossError("the CRC of " + Quoted(key) + " does not match"));
}

absl::StatusOr<std::string> CrcLedger::SettleOwn(CheckpointReader& checkpoint) {
  const std::scoped_lock lock(mutex_);
  proto::CrcRuns open;
  for (const Runs& runs : Join(std::exchange(runs_, {}))) {
    if (runs[0].bytes == runs[0].storage.bytes && runs[0].crc >= 0) {
      SK_RETURN_IF_ERROR(Check(checkpoint, runs));
      continue;
    }
    for (const auto& [storage, bytes, crc] : runs) {
      proto::CrcRuns::Run& run = *open.add_runs();
      run.set_file(storage.file);
      run.set_storage_start(storage.bytes.start);
      run.set_storage_stop(storage.bytes.stop);
      run.set_storage_crc(storage.crc);
      run.set_entry(storage.entry);
      run.set_start(bytes.start);
      run.set_stop(bytes.stop);
      run.set_crc(crc);
    }
  }
  return open.SerializeAsString();
}

absl::Status CrcLedger::Settle(CheckpointReader& checkpoint,
                               const std::vector<std::string>& of_ranks) {
  Runs runs;
  for (const std::string& encoded : of_ranks) {
    proto::CrcRuns open;
    SK_RETURN_IF_ERROR(Parse(encoded, "a message between ranks", open));
    for (const proto::CrcRuns::Run& run : open.runs()) {
      const Storage storage{
          run.file(), {run.storage_start(), run.storage_stop()}, run.storage_crc(), run.entry()};
      runs.push_back({storage, {run.start(), run.stop()}, run.crc()});
    }
  }
  for (const Runs& of_storage : Join(std::move(runs)))
    SK_RETURN_IF_ERROR(Check(checkpoint, of_storage));
  return absl::OkStatus();
}

}  // namespace shardkeep

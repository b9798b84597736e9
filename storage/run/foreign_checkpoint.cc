#include "shardkeep/storage/run/foreign_checkpoint.h"

#include "absl/strings/match.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/run/open_checkpoint.h"

namespace shardkeep {
namespace {

absl::Status ReadInto(const Location& location, ForeignCheckpoint& other) {
  SK_ASSIGN_OR_RETURN(const FileInfo file, location.store().Stat(location.path()));
  other.written = file.time;
  other.info.time = file.time / 1'000'000'000;
  SK_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(location, IfRun::kIgnore));
  const CheckpointReader::Summary& summary = checkpoint->summary();
  SK_ASSIGN_OR_RETURN(const SavedProgress saved, ProgressOf(*checkpoint));
  static_cast<SavedProgress&>(other) = saved;
  other.info.label = summary.run ? summary.run->label : saved.label();
  other.record = summary.run;
  other.info.format = summary.format;
  other.info.condition = Condition::kCommitted;
  for (const CheckpointReader::File& stored : summary.stored_files())
    other.info.bytes += stored.size;
  const std::string& damage = summary.catalog.quirks.damaged_part;
  return damage.empty() ? absl::OkStatus() : absl::DataLossError(damage);
}

}  // namespace

ForeignCheckpoint ExamineForeign(const Location& root, const std::string& name) {
  ForeignCheckpoint other = ForeignByName(root, name);
  absl::Status status = ReadInto(MemberOf(root, name), other);
  return status.ok() ? other : Faulty(std::move(other), std::move(status));
}

ForeignCheckpoint ForeignByName(const Location& root, const std::string& name) {
  ForeignCheckpoint other;
  other.info.name = name;
  other.info.format.clear();
  other.progress = ProgressIn((root / name).Normalized().Name()).value_or(Progress());
  if (!other.progress.step && !other.progress.epoch && absl::StrContains(name, "checkpoint-")) {
    other.progress.step = other.progress.ordinal;
  }
  other.info.label = other.label();
  return other;
}

ForeignCheckpoint Faulty(ForeignCheckpoint other, absl::Status fault) {
  other.info.condition = Condition::kDamaged;
  other.info.damage = std::string(fault.message());
  other.fault = std::move(fault);
  return other;
}

}  // namespace shardkeep

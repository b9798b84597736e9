#include "shardkeep/storage/native/index.h"

#include <algorithm>
#include <limits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/index.pb.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr int kMostReads = 4;
// The protobuf tag of field 15, a fixed64. With this tag and the checksum appended, the file is
// still one protobuf message.
constexpr char kChecksumTag = 0x79;
constexpr size_t kSealSize = 9;
constexpr int64_t kLargestIndex = std::numeric_limits<int32_t>::max();
constexpr int64_t kLargestFile = int64_t{1} << 56;
constexpr int64_t kLargestSequence = int64_t{1} << 62;

void ToTable(const std::vector<ShardFile>& files, proto::FileTable& table, bool is_version_2) {
  for (const ShardFile& file : files) {
    table.add_ranks(file.rank);
    table.add_first_entries(file.first_entry);
    table.add_sizes(file.size);
    table.add_data_sizes(file.data_size);
    table.add_footer_checksums(file.footer_checksum);
    if (!is_version_2) continue;
    table.add_origins(file.origin);
    table.add_entry_starts(static_cast<int>(file.entries.start));
    table.add_entry_stops(static_cast<int>(file.entries.stop));
    table.add_checked(file.checked);
    table.add_entry_shifts(file.entry_shift);
  }
}

absl::StatusOr<std::vector<ShardFile>> FromTable(const proto::FileTable& table, bool is_version_2) {
  const int count = table.ranks_size();
  const bool lacks_columns =
      is_version_2 && (table.origins_size() != count || table.entry_starts_size() != count ||
                       table.entry_stops_size() != count || table.checked_size() != count ||
                       table.entry_shifts_size() != count);
  if (table.first_entries_size() != count || table.sizes_size() != count ||
      table.data_sizes_size() != count || table.footer_checksums_size() != count || lacks_columns) {
    return absl::DataLossError("the columns of the file table differ in length");
  }
  std::vector<ShardFile> files;
  files.reserve(count);
  for (int i = 0; i < count; ++i) {
    ShardFile file{table.ranks(i), table.first_entries(i), table.sizes(i), table.data_sizes(i),
                   table.footer_checksums(i)};
    if (is_version_2) {
      file.entries = {table.entry_starts(i), table.entry_stops(i)};
      file.origin = table.origins(i);
      file.checked = table.checked(i);
      file.entry_shift = table.entry_shifts(i);
    } else {
      const bool is_last = i + 1 == count || table.ranks(i + 1) != file.rank;
      file.entries = {file.first_entry,
                      is_last ? std::numeric_limits<int>::max() : table.first_entries(i + 1)};
    }
    const bool in_order = i == 0 || std::pair(files.back().rank, files.back().first_entry) <
                                        std::pair(file.rank, file.first_entry);
    if (!in_order || file.rank < 0 || file.first_entry < 0 || file.data_size < 0 ||
        file.size <= file.data_size || file.size > kLargestFile || file.checked < 0 ||
        file.checked > file.data_size) {
      return absl::DataLossError(absl::StrCat("row ", i, " of the file table is invalid"));
    }
    files.push_back(file);
  }
  return files;
}

}  // namespace

std::string ShardName(uint64_t save_id, const ShardFile& file) {
  return absl::StrFormat("%s-%05d-%d%s", IdText(save_id), file.rank, file.first_entry,
                         kShardSuffix);
}

std::string EncodeIndex(const Index& index) {
  proto::Index out;
  const bool is_version_2 =
      std::ranges::any_of(index.files, [](const ShardFile& file) { return file.origin != 0; });
  out.set_format_version(is_version_2 ? 2 : 1);
  out.set_save_id(index.save_id);
  out.set_catalog(index.catalog);
  ToTable(index.files, *out.mutable_files(), is_version_2);
  out.set_as_dcp(index.as_dcp);
  out.set_run(EncodeRunRecord(index.run));
  std::string bytes = out.SerializeAsString();
  const uint64_t checksum = Checksum(bytes);
  bytes += kChecksumTag;
  AppendFixed64(checksum, bytes);
  return bytes;
}

absl::StatusOr<Index> DecodeIndex(std::string_view bytes) {
  // The checksum is checked first, so that damage is never taken for a newer version.
  if (bytes.size() < kSealSize) return absl::DataLossError("it is cut short");
  const std::string_view body = bytes.substr(0, bytes.size() - kSealSize);
  if (bytes[body.size()] != kChecksumTag ||
      Fixed64(bytes.substr(body.size() + 1)) != Checksum(body)) {
    return absl::DataLossError("its checksum does not match");
  }
  proto::Index in;
  SK_RETURN_IF_ERROR(Parse(body, "the index", in));
  if (in.format_version() == 0) return absl::DataLossError("it has no format version");
  if (in.format_version() > kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat("it has format version ", in.format_version(),
                                                 ", and this release reads up to ", kFormatVersion,
                                                 ". Upgrade Shardkeep"));
  }
  if (!in.required_features().empty()) {
    return absl::UnimplementedError(absl::StrCat("it needs the feature ",
                                                 Quoted(in.required_features(0)),
                                                 ", which this release lacks. Upgrade Shardkeep"));
  }
  Index index{
      .save_id = in.save_id(), .catalog = std::move(*in.mutable_catalog()), .as_dcp = in.as_dcp()};
  SK_ASSIGN_OR_RETURN(index.files, FromTable(in.files(), in.format_version() >= 2));
  SK_ASSIGN_OR_RETURN(index.run, DecodeRunRecord(in.run()));
  return index;
}

absl::StatusOr<Index> ReadIndex(const Location& folder) {
  const std::string path = (folder / kIndexName).path();
  const auto read = [&]() -> absl::StatusOr<std::string> {
    SK_ASSIGN_OR_RETURN(const auto file, folder.store().Open(path));
    if (file->size() <= kLargestIndex) return ReadString(*file, 0, file->size());
    return absl::DataLossError(absl::StrCat(Quoted(path), " is too large to be an index"));
  };
  SK_RETURN_IF_ERROR(folder.store().Refresh(path));
  // An object that is replaced while it is open gives DataLoss, so the read is tried again.
  absl::StatusOr<std::string> bytes = read();
  for (int reads = 1; reads < kMostReads && absl::IsDataLoss(bytes.status()); ++reads)
    bytes = read();
  SK_RETURN_IF_ERROR(bytes.status());
  auto index = DecodeIndex(*bytes);
  if (index.ok()) return index;
  return Within(Quoted(path) + (absl::IsDataLoss(index.status()) ? " is damaged" : " is too new"),
                index.status());
}

std::string EncodeShardFiles(const std::vector<ShardFile>& files) {
  proto::FileTable table;
  ToTable(files, table, true);
  return table.SerializeAsString();
}

absl::StatusOr<std::vector<ShardFile>> DecodeShardFiles(std::string_view bytes) {
  proto::FileTable table;
  SK_RETURN_IF_ERROR(Parse(bytes, "a file table", table));
  return FromTable(table, true);
}

std::string EncodeRunRecord(const std::optional<RunRecord>& record) {
  if (!record) return "";
  proto::RunRecord out;
  out.set_step(record->label.step);
  if (record->label.epoch) out.set_epoch(*record->label.epoch);
  out.set_tag(record->label.tag);
  for (const auto& [name, value] : record->label.metrics) {
    proto::Metric& metric = *out.add_metrics();
    metric.set_name(name);
    metric.set_value(value);
  }
  out.set_sequence(record->sequence);
  out.set_parent(record->parent);
  out.set_time(record->time);
  const Ancestry& ancestry = record->ancestry;
  out.set_job(ancestry.job);
  for (const auto& [job, kinship] : ancestry.kin) {
    proto::Kinship& added = *out.add_kin();
    added.set_job(job);
    added.set_seen(kinship.seen);
    added.set_continued(kinship.continued);
    added.set_given_up(kinship.given_up);
  }
  if (ancestry.foreign_step) out.set_foreign_step(*ancestry.foreign_step);
  out.mutable_cleared()->Add(ancestry.cleared.begin(), ancestry.cleared.end());
  return out.SerializeAsString();
}

absl::StatusOr<std::optional<RunRecord>> DecodeRunRecord(std::string_view bytes) {
  if (bytes.empty()) return std::nullopt;
  proto::RunRecord in;
  SK_RETURN_IF_ERROR(Parse(bytes, "the run record", in));
  if (in.step() < 0 || in.sequence() < 1 || in.sequence() > kLargestSequence) {
    return absl::DataLossError("its step or sequence number is invalid");
  }
  RunRecord record{{.step = in.step(), .tag = in.tag()}, in.sequence(), in.parent(), in.time()};
  record.ancestry = {.job = in.job(), .cleared = {in.cleared().begin(), in.cleared().end()}};
  for (const proto::Kinship& kinship : in.kin()) {
    record.ancestry.kin[kinship.job()] = {kinship.seen(), kinship.continued(), kinship.given_up()};
  }
  if (in.has_foreign_step()) record.ancestry.foreign_step = in.foreign_step();
  if (in.has_epoch()) record.label.epoch = in.epoch();
  for (const proto::Metric& metric : in.metrics()) {
    record.label.metrics[metric.name()] = metric.value();
  }
  return record;
}

}  // namespace shardkeep

#include "shardkeep/dcp/save/save_history.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/record_hashes.h"

namespace shardkeep {
namespace {

// A multiple of the size of any element.
constexpr int64_t kTraceSize = 256;

Fragment SampleOf(const Record& record) {
  const int64_t start = RoundDown(record.size / 2, kTraceSize);
  return {&record, {start, std::min(record.size, start + kTraceSize)}};
}

size_t TraceKeyOf(const Record& record) {
  using Key = std::tuple<const int&, const int&, const Box&>;
  return absl::Hash<Key>()(Key(record.entry, record.part, record.box));
}

}  // namespace

absl::StatusOr<std::vector<std::optional<SaveHistory::Finding>>> SaveHistory::Examine(
    const CapturedState::Output& output, const RecordSource& source, Workers& workers) {
  const std::vector<Record>& records = output.records;
  std::vector<Fragment> samples;
  for (size_t i = 0; i < records.size(); ++i) {
    if (records[i].size >= (output.of_tensor[i] ? 1 : kLeastShared))
      samples.push_back(SampleOf(records[i]));
  }
  SK_ASSIGN_OR_RETURN(const std::vector<WideHash> sampled, HashRecords(source, samples, workers));

  const bool is_first = traces_.empty();
  absl::flat_hash_map<size_t, Trace> traces(samples.size());
  std::vector<Fragment> wholes;
  for (size_t i = 0; i < samples.size(); ++i) {
    const Record& record = *samples[i].record;
    const size_t key = TraceKeyOf(record);
    traces[key].sample = sampled[i].low;
    const auto last = traces_.find(key);
    if (is_first || (last != traces_.end() && last->second.sample == sampled[i].low))
      wholes.push_back({&record, {0, record.size}});
  }
  SK_ASSIGN_OR_RETURN(const std::vector<WideHash> hashes, HashRecords(source, wholes, workers));

  std::vector<std::optional<Finding>> findings(records.size());
  for (size_t i = 0; i < wholes.size(); ++i) {
    const size_t number = wholes[i].record - records.data();
    const size_t key = TraceKeyOf(records[number]);
    findings[number] = {hashes[i],
                        is_first ? output.of_tensor[number] : traces_[key].hash == hashes[i]};
    traces[key].hash = hashes[i];
  }
  traces_ = std::move(traces);
  return findings;
}

absl::StatusOr<SaveHistory::Files> SaveHistory::FilesOf(const Location& folder, int rank) {
  if (const auto known = files_.find(folder.Name()); known != files_.end()) return known->second;
  SK_ASSIGN_OR_RETURN(Index index, ReadIndex(folder));
  const auto own = std::ranges::equal_range(index.files, rank, {}, &ShardFile::rank);
  return files_[folder.Name()] = {index.save_id, {own.begin(), own.end()}};
}

void SaveHistory::Committed(const std::string& name, Files files, const Donors& donors) {
  std::erase_if(files_, [&](const auto& known) {
    return known.first != donors.source && std::ranges::count(donors.avoided, known.first) == 0;
  });
  files_[name] = std::move(files);
}

}  // namespace shardkeep

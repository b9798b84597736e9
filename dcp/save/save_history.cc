#include "shardkeep/dcp/save/save_history.h"

#include <algorithm>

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

  const bool is_first = is_blank();
  absl::flat_hash_set<uint64_t> new_samples(samples.size());
  std::vector<Fragment> wholes;
  for (size_t i = 0; i < samples.size(); ++i) {
    const Record& record = *samples[i].record;
    const uint64_t sample = sampled[i].low + record.size;
    new_samples.insert(sample);
    if (is_first || samples_.contains(sample)) wholes.push_back({&record, {0, record.size}});
  }
  SK_ASSIGN_OR_RETURN(const std::vector<WideHash> hashes, HashRecords(source, wholes, workers));

  std::vector<std::optional<Finding>> findings(records.size());
  absl::flat_hash_set<uint64_t> new_hashes(wholes.size());
  for (size_t i = 0; i < wholes.size(); ++i) {
    const size_t number = wholes[i].record - records.data();
    findings[number] = {hashes[i],
                        is_first ? output.of_tensor[number] : hashes_.contains(hashes[i].low)};
    new_hashes.insert(hashes[i].low);
  }
  samples_ = std::move(new_samples);
  hashes_ = std::move(new_hashes);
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

#include "shardkeep/dcp/pipeline/writer.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/checksum.h"

namespace shardkeep {

ShardWriter::ShardWriter(Location folder, uint64_t save_id, std::span<FilePlan> plans,
                         const Source& source, Workers& workers)
    : folder_(std::move(folder)),
      save_id_(save_id),
      plans_(plans),
      source_(source),
      workers_(workers),
      progress_(plans.size()) {
  for (size_t f = 0; f < plans_.size(); ++f) {
    const int64_t size = plans_[f].file.data_size;
    progress_[f].checksums.resize(CeilDiv(size, kBlockSize));
    for (int64_t start = 0; start == 0 || start < size; start += kBufferSize) {
      tasks_.push_back({f, {start, std::min(size, start + kBufferSize)}});
      ++progress_[f].tasks_left;
    }
    workers_.Expect(size);
  }
}

absl::Status ShardWriter::Stage(int64_t task, const Buffer& buffer) {
  tasks_[task].staged = buffer.data();
  return Fill(tasks_[task].file, tasks_[task].bytes, buffer.data(), Reuse::kLater);
}

absl::Status ShardWriter::Write(std::span<const int64_t> tasks) {
  return workers_.ForEach(std::ssize(tasks), fills_slowly() ? 2 : 1, [&](int64_t i) {
    const Task& task = tasks_[tasks[i]];
    SK_RETURN_IF_ERROR(Write(task));
    workers_.Advance(task.bytes.size());
    return absl::OkStatus();
  });
}

absl::Status ShardWriter::WriteAll() {
  std::vector<int64_t> all(tasks_.size());
  std::iota(all.begin(), all.end(), 0);
  return Write(all);
}

std::vector<ShardFile> ShardWriter::Created() const {
  std::vector<ShardFile> created;
  for (size_t f = 0; f < plans_.size(); ++f) {
    const Progress& progress = progress_[f];
    const bool begun = progress.file.ok() && *progress.file != nullptr;
    if (begun || progress.tasks_left == 0) created.push_back(plans_[f].file);
  }
  return created;
}

std::span<const Record> ShardWriter::RecordsIn(size_t file, Range bytes) const {
  const std::span<const Record> records = plans_[file].records;
  const auto first = std::ranges::partition_point(
      records, [&](const Record& r) { return r.offset + r.size <= bytes.start; });
  return {first, std::partition_point(first, records.end(),
                                      [&](const Record& r) { return r.offset < bytes.stop; })};
}

absl::StatusOr<WriteFile*> ShardWriter::FileOf(size_t f) {
  Progress& progress = progress_[f];
  const std::scoped_lock lock(progress.mutex);
  if (progress.file.ok() && *progress.file == nullptr) {
    const ShardFile& file = plans_[f].file;
    progress.file =
        folder_.store().Create((folder_ / ShardName(save_id_, file)).path(), file.data_size);
  }
  if (!progress.file.ok()) return progress.file.status();
  return progress.file->get();
}

// Puts these bytes of a file at `out`, with zeros between the records.
absl::Status ShardWriter::Fill(size_t file, Range bytes, std::byte* out, Reuse reuse) const {
  std::vector<Fragment> fragments;
  int64_t filled = bytes.start;
  for (const Record& record : RecordsIn(file, bytes)) {
    if (record.size == 0) continue;
    const int64_t start = std::max(record.offset, bytes.start);
    std::memset(out + (filled - bytes.start), 0, start - filled);
    filled = std::min(record.offset + record.size, bytes.stop);
    fragments.push_back(
        {&record, {start - record.offset, filled - record.offset}, out + (start - bytes.start)});
  }
  std::memset(out + (filled - bytes.start), 0, bytes.stop - filled);
  return source_.fill(fragments, reuse);
}

absl::Status ShardWriter::Write(const Task& task) {
  SK_ASSIGN_OR_RETURN(WriteFile* const file, FileOf(task.file));
  FilePlan& plan = plans_[task.file];
  Progress& progress = progress_[task.file];
  std::optional<Buffer> buffer;
  if (task.staged == nullptr) {
    SK_ASSIGN_OR_RETURN(buffer, Buffer::For(source_.device));
  }
  std::byte* const data = buffer ? buffer->data() : task.staged;
  const auto at = [&](int64_t offset) { return data + (offset - task.bytes.start); };
  const int64_t step = fills_slowly() ? kBufferSize : kWindowSize;
  for (int64_t start = task.bytes.start; start < task.bytes.stop; start += step) {
    const int64_t stop = std::min(start + step, task.bytes.stop);
    if (buffer) SK_RETURN_IF_ERROR(Fill(task.file, {start, stop}, at(start), Reuse::kSoon));
    for (int64_t block = start; block < stop; block += kBlockSize) {
      progress.checksums[block / kBlockSize] =
          Checksum(std::span(at(block), at(std::min(block + kBlockSize, stop))));
    }
  }
  SK_RETURN_IF_ERROR(file->WriteAt(task.bytes.start, std::span(data, at(task.bytes.stop))));
  if (--progress.tasks_left > 0) return absl::OkStatus();

  const std::string footer = EncodeFooter(save_id_, progress.checksums, plan);
  SK_RETURN_IF_ERROR(file->WriteAt(plan.file.data_size, AsBytes(footer)));
  SK_RETURN_IF_ERROR(file->Finish());
  progress.file = nullptr;
  return absl::OkStatus();
}

}  // namespace shardkeep

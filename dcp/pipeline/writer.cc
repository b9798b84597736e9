#include "shardkeep/dcp/pipeline/writer.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/checksum.h"

namespace shardkeep {
namespace {

// A file is created by the first of its tasks and finished by the last, so that few are open at a
// time, and syncing one overlaps with writing the next.
struct Progress {
  std::mutex mutex;
  absl::StatusOr<std::unique_ptr<WriteFile>> file = nullptr;
  std::vector<uint64_t> checksums;
  std::atomic<int64_t> tasks_left = 0;
};

struct Task {
  size_t file = 0;
  Range bytes;
};

class ShardWriter {
 public:
  ShardWriter(const Location& folder, uint64_t save_id, std::span<FilePlan> plans,
              const Source& source)
      : folder_(folder),
        save_id_(save_id),
        plans_(plans),
        source_(source),
        progress_(plans.size()) {}

  absl::Status Run(Workers& workers, std::vector<ShardFile>& created) {
    std::vector<Task> tasks;
    for (size_t f = 0; f < plans_.size(); ++f) {
      const int64_t size = plans_[f].file.data_size;
      progress_[f].checksums.resize(CeilDiv(size, kBlockSize));
      for (int64_t start = 0; start == 0 || start < size; start += kBufferSize) {
        tasks.push_back({f, {start, std::min(size, start + kBufferSize)}});
        ++progress_[f].tasks_left;
      }
      workers.Expect(size);
    }
    absl::Status status =
        workers.ForEach(std::ssize(tasks), fills_slowly() ? 2 : 1, [&](int64_t t) {
          SK_RETURN_IF_ERROR(Write(tasks[t]));
          workers.Advance(tasks[t].bytes.size());
          return absl::OkStatus();
        });
    for (size_t f = 0; f < plans_.size(); ++f) {
      const Progress& progress = progress_[f];
      const bool begun = progress.file.ok() && *progress.file != nullptr;
      if (begun || progress.tasks_left == 0) created.push_back(plans_[f].file);
    }
    return status;
  }

 private:
  bool fills_slowly() const { return source_.reads_files || source_.device != nullptr; }

  absl::StatusOr<WriteFile*> FileOf(size_t f) {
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
  absl::Status Fill(std::span<const Record> records, Range bytes, std::byte* out) const {
    std::vector<Fragment> fragments;
    int64_t filled = bytes.start;
    auto record = std::ranges::partition_point(
        records, [&](const Record& r) { return r.offset + r.size <= bytes.start; });
    for (; record != records.end() && record->offset < bytes.stop; ++record) {
      if (record->size == 0) continue;
      const int64_t start = std::max(record->offset, bytes.start);
      std::memset(out + (filled - bytes.start), 0, start - filled);
      filled = std::min(record->offset + record->size, bytes.stop);
      fragments.push_back({&*record,
                           {start - record->offset, filled - record->offset},
                           out + (start - bytes.start)});
    }
    std::memset(out + (filled - bytes.start), 0, bytes.stop - filled);
    return source_.fill(fragments);
  }

  absl::Status Write(const Task& task) {
    SK_ASSIGN_OR_RETURN(WriteFile* const file, FileOf(task.file));
    FilePlan& plan = plans_[task.file];
    Progress& progress = progress_[task.file];
    SK_ASSIGN_OR_RETURN(const Buffer buffer, Buffer::For(source_.device));
    const int64_t step = fills_slowly() ? kBufferSize : kWindowSize;
    for (int64_t start = task.bytes.start; start < task.bytes.stop; start += step) {
      const int64_t stop = std::min(start + step, task.bytes.stop);
      const auto at = [&](int64_t offset) { return buffer.data() + (offset - task.bytes.start); };
      SK_RETURN_IF_ERROR(Fill(plan.records, {start, stop}, at(start)));
      for (int64_t block = start; block < stop; block += kBlockSize) {
        progress.checksums[block / kBlockSize] =
            Checksum(std::span(at(block), at(std::min(block + kBlockSize, stop))));
      }
    }
    SK_RETURN_IF_ERROR(file->WriteAt(task.bytes.start, buffer.first(task.bytes.size())));
    if (--progress.tasks_left > 0) return absl::OkStatus();

    const std::string footer = EncodeFooter(save_id_, progress.checksums, plan);
    SK_RETURN_IF_ERROR(file->WriteAt(plan.file.data_size, AsBytes(footer)));
    SK_RETURN_IF_ERROR(file->Finish());
    progress.file = nullptr;
    return absl::OkStatus();
  }

  const Location& folder_;
  uint64_t save_id_;
  std::span<FilePlan> plans_;
  const Source& source_;
  std::vector<Progress> progress_;
};

}  // namespace

absl::Status WriteShards(const Location& folder, uint64_t save_id, std::span<FilePlan> plans,
                         const Source& source, Workers& workers, std::vector<ShardFile>& created) {
  return ShardWriter(folder, save_id, plans, source).Run(workers, created);
}

}  // namespace shardkeep

// Streaming a rank's records into files.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/output_file.h"

namespace shardkeep {

// Some bytes of a record, always whole elements, and where to put them.
struct Fragment {
  const Record* record = nullptr;
  Range bytes;
  std::byte* out = nullptr;
};

// Where the bytes of records come from.
struct RecordSource {
  // Called from several threads at once.
  std::function<absl::Status(std::span<const Fragment>, Reuse)> fill;
  // Whether `fill` reads files. It then has a buffer of its own, and is asked for more at a time.
  bool reads_files = false;
  // A GPU that `fill` copies from, if any. It is then asked for more at a time, in pinned memory.
  Device* device = nullptr;
};

struct WrittenFile {
  std::string name;
  int64_t size = 0;
};

// Writes and syncs files. The work is divided into numbered tasks, of a buffer each. Every task
// must be written once: in any order, unless its file is framed or stored in order. Those of
// one part should follow each other, or the store's memory grows.
class FileWriter {
 public:
  FileWriter(Location folder, OutputFiles files, const RecordSource& source, Workers& workers);

  int64_t tasks() const { return std::ssize(tasks_); }
  std::span<const Record> RecordsOf(int64_t task) const {
    return files_[tasks_[task].file]->RecordsIn(tasks_[task].bytes);
  }

  // Before the first write: each file takes the permissions of this one.
  void Succeed(std::string predecessor) { predecessor_ = std::move(predecessor); }

  // Whether it is in the same part of a stored file as the task before it.
  bool Continues(int64_t task) const;

  // Copies a task's bytes into `buffer`, from where they will be written. The source is not asked
  // for them again. May be called for several tasks at once.
  absl::Status Stage(int64_t task, const Buffer& buffer);

  absl::Status Write(std::span<const int64_t> tasks);
  absl::Status WriteAll();

  // Every file that it has created, also after a failure.
  std::vector<WrittenFile> Created() const;

 private:
  // A file is created by the first of its tasks and finished by the last, so that few are open at a
  // time, and syncing one overlaps with writing the next.
  struct Progress {
    std::mutex mutex;
    absl::StatusOr<std::unique_ptr<WriteFile>> file = nullptr;
    std::atomic<int64_t> tasks_left = 0;
    int64_t trailer_size = 0;
    Writing writing;
    // If its tasks take turns: where the one starts whose turn it is.
    int64_t turn = 0;
    std::condition_variable advanced;
  };

  struct Task {
    size_t file = 0;
    Range bytes;
    std::byte* staged = nullptr;
  };

  bool fills_slowly() const { return source_.reads_files || source_.device != nullptr; }

  absl::StatusOr<WriteFile*> FileOf(size_t f);
  absl::Status Fill(size_t file, Range bytes, std::byte* out, Reuse reuse) const;
  absl::Status AwaitTurn(const Task& task);
  void PassTurn(const Task& task);
  absl::Status WriteWhole(const Task& task, WriteFile& file);
  absl::Status WriteByWindow(const Task& task, WriteFile& file);
  absl::Status Write(const Task& task);

  Location folder_;
  std::string predecessor_;
  OutputFiles files_;
  const RecordSource& source_;
  Workers& workers_;
  std::vector<Progress> progress_;
  std::vector<Task> tasks_;
  // Of a task that failed, for those that wait for it.
  std::mutex failure_mutex_;
  absl::Status failure_;
};

}  // namespace shardkeep

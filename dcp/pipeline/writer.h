// Streaming a rank's records into files of any format. CommitRounds makes the FileWriter of a save
// or an export, and Staging fills its buffers ahead of time for a background save.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/output_file.h"

namespace shardkeep {

class Copier;

// A range of a record's bytes, always whole elements, and where to put them. `bytes` counts from
// the start of the record.
struct Fragment {
  const Record* record = nullptr;
  Range bytes;
  std::byte* out = nullptr;
};

// Where the bytes of records come from.
struct RecordSource {
  // Copies the bytes of each fragment to its `out`. Called from several threads at once.
  std::function<absl::Status(std::span<const Fragment>, Reuse)> fill;
  // Whether `fill` reads files. If so, `fill` uses a buffer of its own, and is asked for a whole
  // buffer at a time instead of a window.
  bool reads_files = false;
  // A GPU that some records lie on, or null. `fill` leaves the fragments of such records alone, and
  // `fetch` starts their copies, on `copier`. The copies end before `fill` is called, and may
  // overwrite the bytes between them. The fragments are those of one pinned buffer, in order.
  Device* device = nullptr;
  std::function<absl::Status(std::span<const Fragment>, Copier& copier)> fetch;
  // Returns where a range of a record's bytes lies in host memory, if it is in one piece there, and
  // otherwise null. The function itself may be null.
  std::function<const std::byte*(const Record&, Range)> find;
};

struct WrittenFile {
  std::string name;
  int64_t size = 0;
};

// Writes and syncs files. The work is divided into numbered tasks, each of which covers up to one
// buffer of one file. Every task must be written once. The order is free, unless the file's format
// (OutputFile::frames_in_order) or its store (Writing::in_order) needs the bytes in order. The
// tasks of one upload part should follow each other, because the store holds a part in memory until
// it is complete.
class FileWriter {
 public:
  // `source` and `workers` must outlive the writer.
  FileWriter(Location folder, OutputFiles files, const RecordSource& source, Workers& workers);

  int64_t tasks() const { return std::ssize(tasks_); }
  // Returns the records that have bytes in `task`.
  std::span<const Record> RecordsOf(int64_t task) const {
    return files_[tasks_[task].file]->RecordsIn(tasks_[task].bytes);
  }

  // Makes each new file take the permissions of the file at the path `predecessor`, unless that is
  // empty. Call before the first write.
  void InheritAccessFrom(std::string predecessor) { predecessor_ = std::move(predecessor); }

  // Makes the writer fill `file` instead of creating file number `f`. Call before the first write.
  void WriteInto(size_t f, std::shared_ptr<WriteFile> file) { progress_[f].file = std::move(file); }
  // Returns the place of `task` in the memory of a file that WriteInto was given, if it has one. A
  // task that is staged there needs no further copy.
  std::optional<Buffer> PlaceOf(int64_t task) const;

  // Returns whether `task` is in the same upload part as the task before it. A file that is stored
  // in order counts as one part.
  bool Continues(int64_t task) const;

  // For a source with a GPU: starts the copies of a task's bytes from GPUs into `buffer`. They must
  // have ended when Stage is called.
  absl::Status Fetch(int64_t task, const Buffer& buffer, Copier& copier) const;
  // Copies a task's other bytes into `buffer`, from where they will be written, so `buffer` must
  // stay alive until then. The source is not asked for them again. May be called for several tasks
  // at once.
  absl::Status Stage(int64_t task, const Buffer& buffer);

  // Returns whether every task has been staged.
  bool IsStaged() const;
  // Returns a source that gives the records' bytes from the buffers of Stage. IsStaged must hold,
  // and the records of the files must be consecutive in one array.
  RecordSource Staged() const;
  // Takes the files' bytes out of the workers' expected progress, for a writer that is not going to
  // write, or whose bytes are expected already.
  void Dismiss();

  // Writes `tasks`, which are in increasing order, on the worker threads, and waits for them. A
  // file is finished and synced with its last task.
  absl::Status Write(std::span<const int64_t> tasks);
  absl::Status WriteAll();

  // Returns every file that the writer has created, also after a failure.
  std::vector<WrittenFile> Created() const;

 private:
  // How far one file has got. A file is created by the first of its tasks and finished by the last,
  // so that few files are open at a time, and syncing one overlaps with writing the next.
  struct Progress {
    std::mutex mutex;
    absl::StatusOr<std::shared_ptr<WriteFile>> file = nullptr;
    std::atomic<int64_t> tasks_left = 0;
    int64_t first_task = 0;
    int64_t trailer_size = 0;
    Writing writing;
    // For a file whose tasks go in order: the offset of the task whose turn it is.
    int64_t turn = 0;
    std::condition_variable advanced;
  };

  struct Task {
    size_t file = 0;
    Range bytes;
    // The buffer that Stage has filled, or null if the task is not staged.
    std::byte* staged = nullptr;
  };

  // Returns the staged bytes from `start` of `record` up to the end of their buffer.
  std::span<const std::byte> StagedFrom(const Record& record, int64_t start) const;
  // Returns file number `f`, creating it on the first call.
  absl::StatusOr<WriteFile*> FileOf(size_t f);
  // Returns the fragments in `bytes` of a file, for the memory at `out`.
  std::vector<Fragment> FragmentsOf(size_t file, Range bytes, std::byte* out) const;
  absl::Status Fill(size_t file, Range bytes, std::byte* out, Reuse reuse) const;
  absl::Status AwaitTurn(const Task& task);
  void PassTurn(const Task& task);
  // `buffer` is empty, or has the task's bytes from GPUs.
  absl::Status WriteWhole(const Task& task, std::optional<Buffer> buffer, WriteFile& file);
  absl::Status WriteByWindow(const Task& task, WriteFile& file);
  absl::Status Write(const Task& task, std::optional<Buffer> fetched);

  Location folder_;
  std::string predecessor_;
  OutputFiles files_;
  const RecordSource& source_;
  Workers& workers_;
  std::vector<Progress> progress_;
  std::vector<Task> tasks_;
  // The error of the first task that failed, so that tasks waiting for their turn give up.
  std::mutex failure_mutex_;
  absl::Status failure_;
};

}  // namespace shardkeep

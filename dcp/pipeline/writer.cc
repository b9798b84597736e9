#include "shardkeep/dcp/pipeline/writer.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/in_flight.h"

namespace shardkeep {

FileWriter::FileWriter(Location folder, OutputFiles files, const RecordSource& source,
                       Workers& workers)
    : folder_(std::move(folder)),
      files_(std::move(files)),
      source_(source),
      workers_(workers),
      progress_(files_.size()) {
  int64_t largest = 0;
  for (size_t f = 0; f < files_.size(); ++f) {
    const int64_t size = files_[f]->size();
    largest = std::max(largest, size);
    progress_[f].first_task = std::ssize(tasks_);
    progress_[f].writing = folder_.store().WritingOf(size);
    for (int64_t start = 0; start == 0 || start < size; start += kBufferSize) {
      tasks_.push_back({f, {start, std::min(size, start + kBufferSize)}});
      ++progress_[f].tasks_left;
    }
    workers_.Expect(size);
  }
  workers_.WillWrite(folder_.store(), largest);
}

bool FileWriter::Continues(int64_t task) const {
  const int64_t start = tasks_[task].bytes.start;
  const Writing& writing = progress_[tasks_[task].file].writing;
  return writing.in_order ? start > 0 : writing.part_size > 0 && start % writing.part_size != 0;
}

std::optional<Buffer> FileWriter::PlaceOf(int64_t task) const {
  const auto& [f, bytes, staged] = tasks_[task];
  const auto& file = progress_[f].file;
  if (!file.ok() || *file == nullptr || bytes.start + kBufferSize > std::ssize((*file)->Memory()))
    return std::nullopt;
  return Buffer::Over(&(*file)->Memory()[bytes.start]);
}

bool FileWriter::IsStaged() const {
  return std::ranges::all_of(tasks_, [](const Task& task) { return task.staged != nullptr; });
}

absl::Status FileWriter::Stage(int64_t task, const Buffer& buffer) {
  tasks_[task].staged = buffer.data();
  return Fill(tasks_[task].file, tasks_[task].bytes, buffer.data(), Reuse::kLater);
}

absl::Status FileWriter::Fetch(int64_t task, const Buffer& buffer, Copier& copier) const {
  copier.OverwriteGaps();
  return source_.fetch(FragmentsOf(tasks_[task].file, tasks_[task].bytes, buffer.data()), copier);
}

std::span<const std::byte> FileWriter::StagedFrom(const Record& record, int64_t start) const {
  const auto after = std::ranges::upper_bound(
      files_, &record, {}, [](const auto& file) { return file->records().data(); });
  const int64_t offset = record.offset + start;
  const Task& task =
      tasks_[progress_[after - files_.begin() - 1].first_task + offset / kBufferSize];
  return std::span(task.staged, task.bytes.size()).subspan(offset - task.bytes.start);
}

RecordSource FileWriter::Staged() const {
  const auto fill = [this](std::span<const Fragment> fragments, Reuse /*reuse*/) {
    for (const auto& [record, bytes, out] : fragments) {
      for (int64_t done = 0; done < bytes.size();) {
        const std::span<const std::byte> rest = StagedFrom(*record, bytes.start + done);
        const int64_t size = std::min(std::ssize(rest), bytes.size() - done);
        std::memcpy(out + done, rest.data(), size);
        done += size;
      }
    }
    return absl::OkStatus();
  };
  const auto find = [this](const Record& record, Range bytes) {
    const std::span<const std::byte> rest = StagedFrom(record, bytes.start);
    return std::ssize(rest) >= bytes.size() ? rest.data() : nullptr;
  };
  return {.fill = fill, .find = find};
}

void FileWriter::Dismiss() {
  for (const auto& file : files_) workers_.Expect(-file->size());
}

absl::Status FileWriter::Write(std::span<const int64_t> tasks) {
  std::vector<int64_t> fetched;
  std::ranges::copy_if(tasks, std::back_inserter(fetched), [&](int64_t task) {
    return source_.device != nullptr && tasks_[task].staged == nullptr;
  });
  // With a GPU, each thread counts for its buffer, and for one in each of the prefetcher's waves.
  const int buffers = !fetched.empty() ? 3 : source_.reads_files ? 2 : 1;
  Prefetcher prefetcher(std::ssize(fetched), workers_.ThreadsFor(buffers), source_.device,
                        [&](int64_t i, const Buffer& buffer, Copier& copier) {
                          return Fetch(fetched[i], buffer, copier);
                        });
  return workers_.ForEach(std::ssize(tasks), buffers, [&](int64_t i) {
    const Task& task = tasks_[tasks[i]];
    absl::Status status = Guarded([&]() -> absl::Status {
      const auto found = std::ranges::lower_bound(fetched, tasks[i]);
      if (found == fetched.end() || *found != tasks[i]) return Write(task, std::nullopt);
      SK_ASSIGN_OR_RETURN(Buffer buffer, prefetcher.Take(found - fetched.begin()));
      return Write(task, std::move(buffer));
    });
    if (status.ok()) workers_.Advance(task.bytes.size());
    const std::scoped_lock lock(failure_mutex_);
    failure_.Update(status);
    return status;
  });
}

absl::Status FileWriter::WriteAll() {
  std::vector<int64_t> all(tasks_.size());
  std::iota(all.begin(), all.end(), 0);
  return Write(all);
}

std::vector<WrittenFile> FileWriter::Created() const {
  std::vector<WrittenFile> created;
  for (size_t f = 0; f < files_.size(); ++f) {
    const Progress& progress = progress_[f];
    const bool begun = progress.file.ok() && *progress.file != nullptr;
    if (!begun && progress.tasks_left > 0) continue;
    created.push_back({files_[f]->name(), files_[f]->size() + progress.trailer_size});
  }
  return created;
}

absl::StatusOr<WriteFile*> FileWriter::FileOf(size_t f) {
  Progress& progress = progress_[f];
  const std::scoped_lock lock(progress.mutex);
  if (progress.file.ok() && *progress.file == nullptr) {
    const std::string path = (folder_ / files_[f]->name()).path();
    progress.file = folder_.store().Create(path, files_[f]->size());
    if (progress.file.ok() && !predecessor_.empty())
      folder_.store().InheritAccess(path, predecessor_);
  }
  if (!progress.file.ok()) return progress.file.status();
  return progress.file->get();
}

std::vector<Fragment> FileWriter::FragmentsOf(size_t file, Range bytes, std::byte* out) const {
  const std::span<const Record> records = files_[file]->RecordsIn(bytes);
  std::vector<Fragment> fragments;
  fragments.reserve(records.size());
  for (const Record& record : records) {
    if (record.size == 0) continue;
    const int64_t start = std::max(record.offset, bytes.start);
    const int64_t stop = std::min(record.offset + record.size, bytes.stop);
    fragments.push_back(
        {&record, {start - record.offset, stop - record.offset}, out + (start - bytes.start)});
  }
  return fragments;
}

// Puts `bytes` of a file at `out`, with zeros between the records.
absl::Status FileWriter::Fill(size_t file, Range bytes, std::byte* out, Reuse reuse) const {
  const std::vector<Fragment> fragments = FragmentsOf(file, bytes, out);
  std::byte* filled = out;
  for (const Fragment& fragment : fragments) {
    std::memset(filled, 0, fragment.out - filled);
    filled = fragment.out + fragment.bytes.size();
  }
  std::memset(filled, 0, out + bytes.size() - filled);
  return source_.fill(fragments, reuse);
}

// Waits until the file's earlier tasks have had their turns. Tasks start in order, so the earliest
// never waits and there is no deadlock.
absl::Status FileWriter::AwaitTurn(const Task& task) {
  Progress& progress = progress_[task.file];
  std::unique_lock lock(progress.mutex);
  const auto is_next = [&] { return progress.turn == task.bytes.start; };
  while (!progress.advanced.wait_for(lock, std::chrono::milliseconds(10), is_next)) {
    const std::scoped_lock failure_lock(failure_mutex_);
    SK_RETURN_IF_ERROR(failure_);
    if (workers_.cancelled()) return Cancelled();
  }
  return absl::OkStatus();
}

void FileWriter::PassTurn(const Task& task) {
  Progress& progress = progress_[task.file];
  const std::scoped_lock lock(progress.mutex);
  progress.turn = task.bytes.stop;
  progress.advanced.notify_all();
}

absl::Status FileWriter::WriteWhole(const Task& task, std::optional<Buffer> buffer,
                                    WriteFile& file) {
  OutputFile& output = *files_[task.file];
  Progress& progress = progress_[task.file];
  if (task.staged == nullptr && !buffer) buffer.emplace();
  std::byte* const data = buffer ? buffer->data() : task.staged;
  const auto at = [&](int64_t offset) { return data + (offset - task.bytes.start); };
  const int64_t step = source_.reads_files ? kBufferSize : kWindowSize;
  for (int64_t start = task.bytes.start; start < task.bytes.stop; start += step) {
    const int64_t stop = std::min(start + step, task.bytes.stop);
    if (buffer) SK_RETURN_IF_ERROR(Fill(task.file, {start, stop}, at(start), Reuse::kSoon));
    output.Digest({start, stop}, at(start));
  }
  const bool stored_in_order = progress.writing.in_order;
  if (stored_in_order || output.frames_in_order()) SK_RETURN_IF_ERROR(AwaitTurn(task));
  if (!stored_in_order && output.frames_in_order()) PassTurn(task);
  output.Frame(task.bytes, data);
  SK_RETURN_IF_ERROR(file.WriteAt(task.bytes.start, std::span(data, at(task.bytes.stop))));
  if (stored_in_order) PassTurn(task);
  return absl::OkStatus();
}

// Writes a task a window at a time, for a file system in memory, so that the kernel copies each
// window while it is still in the CPU's cache. The kernel lets one thread at a time write a file,
// and threads that waited there would spin, so they wait on a mutex instead.
absl::Status FileWriter::WriteByWindow(const Task& task, WriteFile& file) {
  OutputFile& output = *files_[task.file];
  const std::scoped_lock lock(progress_[task.file].mutex);
  const Buffer buffer;
  for (int64_t start = task.bytes.start; start < task.bytes.stop; start += kWindowSize) {
    const Range window{start, std::min(start + kWindowSize, task.bytes.stop)};
    SK_RETURN_IF_ERROR(Fill(task.file, window, buffer.data(), Reuse::kSoon));
    output.Digest(window, buffer.data());
    output.Frame(window, buffer.data());
    SK_RETURN_IF_ERROR(file.WriteAt(start, buffer.first(window.size())));
  }
  return absl::OkStatus();
}

absl::Status FileWriter::Write(const Task& task, std::optional<Buffer> fetched) {
  SK_ASSIGN_OR_RETURN(WriteFile* const file, FileOf(task.file));
  OutputFile& output = *files_[task.file];
  Progress& progress = progress_[task.file];
  if (task.staged == nullptr && !fetched && !file->Memory().empty())
    fetched = PlaceOf(&task - tasks_.data());
  const bool by_window = file->IsInMemory() && task.staged == nullptr && !fetched &&
                         !source_.reads_files && !output.frames_in_order();
  SK_RETURN_IF_ERROR(by_window ? WriteByWindow(task, *file)
                               : WriteWhole(task, std::move(fetched), *file));
  if (--progress.tasks_left > 0) return absl::OkStatus();

  const std::string trailer = output.Trailer();
  progress.trailer_size = std::ssize(trailer);
  SK_RETURN_IF_ERROR(file->WriteAt(output.size(), AsBytes(trailer)));
  SK_RETURN_IF_ERROR(file->Finish());
  progress.file = nullptr;
  return absl::OkStatus();
}

}  // namespace shardkeep

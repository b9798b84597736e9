#include "shardkeep/storage/stores/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

// Makes the system call `body`, and returns an error that says that it cannot `action` the path.
template <typename Body>
absl::StatusOr<int64_t> Attempt(const char* action, const std::string& path, Body body) {
  const int64_t result = posix::Call({}, action, path, body);
  if (result < 0) return posix::Failure(static_cast<int>(-result), action, path);
  return result;
}

}  // namespace

MappedFile::MappedFile(std::string path, posix::Descriptor descriptor)
    : path_(std::move(path)), descriptor_(std::move(descriptor)), process_(::getpid()) {}

MappedFile::~MappedFile() { Unmap(); }

absl::StatusOr<std::unique_ptr<MappedFile>> MappedFile::Create(const std::string& path) {
  posix::Descriptor opened({}, path, O_RDWR | O_CREAT | O_EXCL);
  if (!opened.is_open()) return posix::Failure(-opened.get(), "create", path);
  SK_RETURN_IF_ERROR(
      Attempt("protect", path, [&] { return ::fchmod(opened.get(), S_IRUSR | S_IWUSR); }).status());
  return std::unique_ptr<MappedFile>(new MappedFile(path, std::move(opened)));
}

absl::Status MappedFile::Renew(const std::string& path, int64_t room, int64_t mapped,
                               int64_t alignment) {
  const auto rename = [&] { return ::rename(path_.c_str(), path.c_str()); };
  SK_RETURN_IF_ERROR(Attempt("rename", path_, rename).status());
  path_ = path;
  end_ = 0;
  // A store into the memory of a file that someone has cut short would end the process.
  struct stat info{};
  SK_RETURN_IF_ERROR(
      Attempt("examine", path_, [&] { return ::fstat(descriptor_.get(), &info); }).status());
  if (info.st_size != allocated_ || info.st_nlink != 1) {
    return absl::FailedPreconditionError("another program has changed or linked the file");
  }
  if (room > allocated_) {
    const auto allocate = [&] {
      return ::fallocate(descriptor_.get(), 0, allocated_, room - allocated_);
    };
    SK_RETURN_IF_ERROR(Attempt("reserve space for", path_, allocate).status());
    allocated_ = room;
  }
  return mapped == std::ssize(memory_) ? absl::OkStatus() : Map(mapped, alignment);
}

absl::Status MappedFile::Map(int64_t size, int64_t alignment) {
  Unmap();
  if (size == 0) return absl::OkStatus();
  void* const area = ::mmap(nullptr, size + alignment, PROT_NONE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (area == MAP_FAILED) return posix::Failure(errno, "map", path_);
  const size_t lead = -reinterpret_cast<uintptr_t>(area) % alignment;
  memory_ = {static_cast<std::byte*>(area) + lead, static_cast<size_t>(size)};
  if (lead > 0) ::munmap(area, lead);
  ::munmap(memory_.data() + size, alignment - lead);
  if (::mmap(memory_.data(), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
             descriptor_.get(), 0) == MAP_FAILED) {
    const int error = errno;
    Unmap();
    return posix::Failure(error, "map", path_);
  }
  ::madvise(memory_.data(), size, MADV_DONTFORK);
  return absl::OkStatus();
}

void MappedFile::Unmap() {
  if (!memory_.empty() && process_ == ::getpid()) ::munmap(memory_.data(), memory_.size());
  memory_ = {};
}

absl::Status MappedFile::WriteAt(int64_t offset, std::span<const std::byte> data) {
  const int64_t stop = offset + std::ssize(data);
  const bool is_there = stop <= std::ssize(memory_) && data.data() == memory_.data() + offset;
  for (int64_t at = is_there ? stop : offset; at < stop;) {
    const auto write = [&] {
      return ::pwrite(descriptor_.get(), &data[at - offset], stop - at, at);
    };
    SK_ASSIGN_OR_RETURN(const int64_t count, Attempt("write", path_, write));
    at += count;
  }
  for (int64_t known = end_; known < stop && !end_.compare_exchange_weak(known, stop);) {
  }
  return absl::OkStatus();
}

absl::Status MappedFile::Finish() {
  allocated_ = end_;
  return Attempt("cut off", path_, [&] { return ::ftruncate(descriptor_.get(), end_); }).status();
}

}  // namespace shardkeep

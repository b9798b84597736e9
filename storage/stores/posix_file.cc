#include "shardkeep/storage/stores/posix_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <system_error>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/text.h"

namespace shardkeep::posix {
namespace {

// The fewest bytes for which direct I/O is used. For fewer, waiting for the device costs more than
// passing through the cache.
constexpr int64_t kSmallestDirect = 256 << 10;

absl::StatusCode CodeOf(int error) {
  switch (error) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EEXIST:
      return absl::StatusCode::kAlreadyExists;
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::StatusCode::kPermissionDenied;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
      return absl::StatusCode::kResourceExhausted;
    case ENOTDIR:
    case EISDIR:
    case ENAMETOOLONG:
    case ELOOP:
      return absl::StatusCode::kInvalidArgument;
    default:
      return absl::StatusCode::kUnavailable;
  }
}

// A file opened twice: once as usual, and once for direct I/O if the file system has it.
class OpenFile {
 public:
  OpenFile(SharedOptions options, std::string path, Descriptor buffered, int access, int64_t size)
      : options_(std::move(options)), path_(std::move(path)), buffered_(std::move(buffered)) {
    if (options_->direct_io && size >= kSmallestDirect) {
      direct_ = Descriptor(*options_, path_, access | O_DIRECT);
      // The name may have been given to another file in between.
      direct_works_ = direct_.is_open() && SameFile(direct_, buffered_);
    }
  }

  const std::string& path() const { return path_; }
  int descriptor() const { return buffered_.get(); }
  bool direct_works() const { return direct_works_; }

  template <typename Body>
  int64_t Call(std::string_view name, Body body) const {
    return posix::Call(*options_, name, path_, body);
  }

  // Makes one pread or pwrite of `memory` or a prefix of it: direct if a large prefix is aligned,
  // and otherwise buffered. Returns the bytes moved, or minus the errno.
  template <typename Byte, typename Syscall>
  int64_t Transfer(std::string_view name, Syscall syscall, int64_t offset, std::span<Byte> memory,
                   Caching caching) {
    const int64_t aligned = RoundDown(std::ssize(memory), kIoAlignment);
    if (caching == Caching::kBypass && direct_works_ && aligned >= kSmallestDirect &&
        offset % kIoAlignment == 0 &&
        reinterpret_cast<uintptr_t>(memory.data()) % kIoAlignment == 0) {
      const int64_t moved =
          Call(name, [&] { return syscall(direct_.get(), memory.data(), aligned, offset); });
      // Some file systems accept O_DIRECT at open, and refuse the transfers.
      if (moved != -EINVAL) return moved;
      direct_works_ = false;
    }
    return Call(name, [&] { return syscall(descriptor(), memory.data(), memory.size(), offset); });
  }

  // Closes the file, and returns an errno or 0. Network file systems report failed writes on close.
  int Close() {
    for (Descriptor* open : {&direct_, &buffered_}) {
      if (!open->is_open()) continue;
      // The descriptor is gone even after EINTR, so the call is never repeated.
      const int64_t result =
          Call("close", [&] { return ::close(open->Release()) == 0 || errno == EINTR ? 0 : -1; });
      if (result < 0) return static_cast<int>(-result);
    }
    return 0;
  }

 private:
  static bool SameFile(const Descriptor& a, const Descriptor& b) {
    struct stat first{};
    struct stat second{};
    return ::fstat(a.get(), &first) == 0 && ::fstat(b.get(), &second) == 0 &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
  }

  SharedOptions options_;
  std::string path_;
  Descriptor buffered_;
  Descriptor direct_;
  std::atomic<bool> direct_works_ = false;
};

class PosixReadFile final : public ReadFile {
 public:
  PosixReadFile(SharedOptions options, std::string path, Descriptor descriptor,
                const struct stat& info)
      : file_(std::move(options), std::move(path), std::move(descriptor), O_RDONLY, info.st_size),
        size_(info.st_size),
        changed_(Nanoseconds(info.st_ctim)),
        inode_(info.st_ino) {}

  int64_t size() const override { return size_; }

  std::string version() const override {
    struct stat info{};
    return ::fstat(file_.descriptor(), &info) == 0 ? absl::StrCat(Nanoseconds(info.st_mtim)) : "";
  }

  // The identity has the time of the last status change, which no tool can copy. On FUSE it leaves
  // out the inode, because some mounts make inode numbers up.
  std::string identity() const override {
    struct statfs system{};
    const bool is_fuse = ::fstatfs(file_.descriptor(), &system) == 0 && system.f_type == kFuseMagic;
    return absl::StrCat(changed_, " ", size_, " ", is_fuse ? 0 : inode_);
  }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching caching) override {
    while (!out.empty()) {
      const int64_t count = file_.Transfer("pread", ::pread, offset, out, caching);
      if (count < 0) return Failure(static_cast<int>(-count), "read", file_.path());
      if (count == 0) {
        return absl::DataLossError(
            absl::StrCat(Quoted(file_.path()), " ends before byte ", offset));
      }
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

  bool IsCached(int64_t offset, int64_t size) override {
    const int64_t page = ::sysconf(_SC_PAGESIZE);
    const int64_t start = RoundDown(offset, page);
    const int64_t length = RoundUp(offset + size, page) - start;
    // The mapping is never touched, so a file that shrinks cannot raise SIGBUS.
    void* mapping = ::mmap(nullptr, length, PROT_READ, MAP_SHARED, file_.descriptor(), start);
    if (mapping == MAP_FAILED) return false;
    std::vector<unsigned char> pages(length / page);
    const bool known = ::mincore(mapping, length, pages.data()) == 0;
    ::munmap(mapping, length);
    return known && 2 * std::ranges::count_if(pages, [](int flags) { return (flags & 1) != 0; }) >
                        std::ssize(pages);
  }

 private:
  OpenFile file_;
  int64_t size_;
  int64_t changed_;
  ino_t inode_;
};

class PosixWriteFile final : public WriteFile {
 public:
  PosixWriteFile(SharedOptions options, std::string path, Descriptor descriptor, int64_t size)
      : file_(std::move(options), std::move(path), std::move(descriptor), O_WRONLY, size) {
    struct statfs system{};
    in_memory_ = size >= kSmallestDirect && ::fstatfs(file_.descriptor(), &system) == 0 &&
                 system.f_type == TMPFS_MAGIC;
  }

  bool IsInMemory() const override { return in_memory_; }

  // Allocates the file's space. Doing so finds a full disk before any data is written, and lets
  // direct writes run side by side, which writes that extend a file cannot. File systems without
  // fallocate do without, and in memory it would only be a second pass over the pages.
  absl::Status Reserve(int64_t size) {
    if (size == 0 || in_memory_) return absl::OkStatus();
    const int64_t result =
        file_.Call("fallocate", [&] { return ::fallocate(file_.descriptor(), 0, 0, size); });
    if (result == 0 || result == -EOPNOTSUPP || result == -ENOSYS || result == -EINVAL) {
      return absl::OkStatus();
    }
    return Failure(static_cast<int>(-result), "reserve space for", file_.path());
  }

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) override {
    for (int64_t done = 0; done < std::ssize(data);) {
      const int64_t count =
          file_.Transfer("pwrite", ::pwrite, offset + done, data.subspan(done), Caching::kBypass);
      if (count <= 0) {
        return Failure(count == 0 ? ENOSPC : static_cast<int>(-count), "write", file_.path());
      }
      done += count;
    }
    if (!file_.direct_works() && std::ssize(data) >= kSmallestDirect) {
      // Start write-back early. The call does not wait, so any error is left for fsync to report.
      ::sync_file_range(file_.descriptor(), offset, std::ssize(data), SYNC_FILE_RANGE_WRITE);
    }
    return absl::OkStatus();
  }

  // A failed fsync is never tried again: the kernel may have dropped the data and would say OK.
  absl::Status Finish() override {
    const int64_t result = file_.Call("fsync", [&] { return ::fsync(file_.descriptor()); });
    if (result < 0) return Failure(static_cast<int>(-result), "sync", file_.path());
    const int error = file_.Close();
    return error == 0 ? absl::OkStatus() : Failure(error, "close", file_.path());
  }

 private:
  OpenFile file_;
  bool in_memory_ = false;
};

}  // namespace

absl::Status Failure(int error, const char* action, const std::string& path) {
  return {CodeOf(error), absl::StrCat("cannot ", action, " ", Quoted(path), ": ",
                                      std::generic_category().message(error))};
}

// O_NONBLOCK keeps a named pipe from blocking the open, and means nothing for regular files.
Descriptor::Descriptor(const PosixOptions& options, const std::string& path, int flags)
    : number_(static_cast<int>(Call(options, "open", path, [&] {
        const int never_block = (flags & O_ACCMODE) == O_RDONLY ? O_NONBLOCK : 0;
        return ::open(path.c_str(), flags | never_block | O_CLOEXEC, 0666);
      }))) {}

Descriptor::~Descriptor() {
  if (is_open()) ::close(number_);
}

absl::StatusOr<std::unique_ptr<ReadFile>> OpenForReading(const SharedOptions& options,
                                                         const std::string& path) {
  Descriptor descriptor(*options, path, O_RDONLY);
  if (!descriptor.is_open()) return Failure(-descriptor.get(), "open", path);
  struct stat info{};
  if (::fstat(descriptor.get(), &info) != 0) return Failure(errno, "examine", path);
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(Quoted(path), " is not a regular file"));
  }
  return std::make_unique<PosixReadFile>(options, path, std::move(descriptor), info);
}

absl::StatusOr<std::unique_ptr<WriteFile>> OpenForWriting(const SharedOptions& options,
                                                          const std::string& path) {
  Descriptor descriptor(*options, path, O_WRONLY);
  if (!descriptor.is_open()) return Failure(-descriptor.get(), "open", path);
  return std::make_unique<PosixWriteFile>(options, path, std::move(descriptor), 0);
}

absl::StatusOr<std::unique_ptr<WriteFile>> CreateForWriting(const SharedOptions& options,
                                                            const std::string& path, int64_t size) {
  Descriptor descriptor(*options, path, O_WRONLY | O_CREAT | O_EXCL);
  if (!descriptor.is_open()) return Failure(-descriptor.get(), "create", path);
  auto file = std::make_unique<PosixWriteFile>(options, path, std::move(descriptor), size);
  if (absl::Status reserved = file->Reserve(size); !reserved.ok()) {
    ::unlink(path.c_str());
    return reserved;
  }
  return file;
}

}  // namespace shardkeep::posix

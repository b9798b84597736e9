#include "shardkeep/storage/posix_store.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/stores/bucket_mount.h"
#include "shardkeep/storage/stores/posix_file.h"

namespace shardkeep {
namespace {

namespace fs = std::filesystem;
using posix::Failure;

fs::path FolderOf(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

bool Unsupported(int error) { return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP; }

constexpr char kAclName[] = "system.posix_acl_access";

class PosixStore final : public Store {
 public:
  explicit PosixStore(PosixOptions options)
      : options_(std::make_shared<const PosixOptions>(std::move(options))) {}

  // The errors show only the start of a URL, since the rest may hold a password.
  absl::Status Validate(const std::string& path) const override {
    const std::string start = path.substr(0, path.find('/'));
    if (SchemeOf(path).empty() && !SchemeOf(start + "//").empty()) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quoted(start + "/..."), " is a URL that has lost a slash, as in pathlib.Path. ",
          "If it is meant as a local path, begin it with ./"));
    }
    if (SchemeOf(path).empty()) return absl::OkStatus();
    return absl::UnimplementedError(absl::StrCat(
        "URLs of ", std::string(SchemeOf(path)),
        ":// work only in Python, through fsspec. Here a path is a local one, or an s3:// URL"));
  }

  std::string Normalize(const std::string& path) const override {
    std::error_code error;
    const fs::path absolute = fs::absolute(path, error);
    if (error) return path;
    const fs::path normal = absolute.lexically_normal();
    return normal.has_filename() ? normal : normal.parent_path();
  }

  std::string Resolve(const std::string& path) const override {
    std::error_code error;
    const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
    return error ? path : Normalize(real);
  }

  absl::Status Require(Need need, const std::string& path) const override {
    return RefuseBucketMount(need, Resolve(path));
  }

  // An NFS client asks its server when a folder is opened. A FUSE client such as GlusterFS's keeps
  // names, sizes and small files for a while, and renews them only when it lists their folder.
  absl::Status Refresh(const std::string& path) override {
    const fs::path folder = FolderOf(path);
    struct statfs system{};
    if (::statfs(folder.c_str(), &system) != 0) return absl::OkStatus();
    if (system.f_type == NFS_SUPER_MAGIC) {
      const posix::Descriptor opened(*options_, folder, O_RDONLY | O_DIRECTORY);
    }
    if (system.f_type != posix::kFuseMagic) return absl::OkStatus();
    const absl::StatusOr<std::vector<std::string>> names = List(folder);
    const bool is_gone =
        names.ok() && !std::ranges::binary_search(*names, fs::path(path).filename().string());
    return is_gone ? Failure(ENOENT, "find", path) : absl::OkStatus();
  }

  absl::StatusOr<FileInfo> Stat(const std::string& path) override {
    struct stat info{};
    if (const int error = Call("stat", path, [&] { return ::stat(path.c_str(), &info); })) {
      return Failure(error, "find", path);
    }
    return FileInfo{.is_folder = S_ISDIR(info.st_mode),
                    .size = info.st_size,
                    .time = posix::Nanoseconds(info.st_mtim)};
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    std::vector<std::string> names;
    const int error = Call("readdir", folder, [&] {
      names.clear();
      std::error_code code;
      for (fs::directory_iterator it(folder, code), end; !code && it != end; it.increment(code)) {
        names.push_back(it->path().filename());
      }
      errno = code.value();
      return code ? -1 : 0;
    });
    if (error != 0) return Failure(error, "list", folder);
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::unique_ptr<ReadFile>> Open(const std::string& path) override {
    return posix::OpenForReading(options_, path);
  }

  absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                    int64_t size) override {
    auto file = posix::CreateForWriting(options_, path, size);
    if (!absl::IsNotFound(file.status())) return file;
    SK_RETURN_IF_ERROR(MakeFolder(FolderOf(path)));
    return posix::CreateForWriting(options_, path, size);
  }

  // Errors are ignored: a file system without modes refuses these calls, and has no permissions to
  // keep.
  void InheritAccess(const std::string& heir, const std::string& predecessor) override {
    struct stat old{};
    struct stat own{};
    if (::lstat(predecessor.c_str(), &old) != 0 || S_ISLNK(old.st_mode) ||
        ::lstat(heir.c_str(), &own) != 0) {
      return;
    }
    mode_t mode = (old.st_mode & ALLPERMS) | (S_ISDIR(old.st_mode) ? S_IRWXU : 0);
    std::string acl(XATTR_SIZE_MAX, '\0');
    const ssize_t size = ::getxattr(predecessor.c_str(), kAclName, acl.data(), acl.size());
    if (size > 0) ::setxattr(heir.c_str(), kAclName, acl.data(), size, 0);
    if (own.st_gid != old.st_gid &&
        ::chown(heir.c_str(), static_cast<uid_t>(-1), old.st_gid) != 0) {
      // The user is not in the old group, whose rights must not pass to another group.
      mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    }
    ::chmod(heir.c_str(), mode);
  }

  absl::Status MakePrivateFolder(const std::string& folder) override {
    const int error = Call("mkdir", folder, [&] { return ::mkdir(folder.c_str(), S_IRWXU); });
    return error == 0 || error == EEXIST ? absl::OkStatus() : Failure(error, "make", folder);
  }

  absl::Status MakePrivate(const std::string& path) override {
    struct stat info{};
    if (::lstat(path.c_str(), &info) != 0) return Failure(errno, "find", path);
    if (S_ISLNK(info.st_mode) || info.st_uid != ::geteuid()) {
      return absl::PermissionDeniedError(Quoted(path) + " is a link, or belongs to another user");
    }
    if ((info.st_mode & (S_IRWXG | S_IRWXO)) == 0) return absl::OkStatus();
    const int error =
        Call("chmod", path, [&] { return ::chmod(path.c_str(), info.st_mode & S_IRWXU); });
    return error == 0 ? absl::OkStatus() : Failure(error, "protect", path);
  }

  bool CanMap(const std::string& folder) const override {
    struct statfs system{};
    // A MappedFile would bypass the hook.
    return !options_->intercept && ::statfs(folder.c_str(), &system) == 0 &&
           system.f_type == TMPFS_MAGIC;
  }

  absl::Status Touch(const std::string& path) override {
    const absl::Status created = Create(path, 0).status();
    return absl::IsAlreadyExists(created) ? absl::OkStatus() : created;
  }

  absl::Status Publish(const std::string& ticket, const std::string& path,
                       std::string_view contents, IfExists if_exists) override {
    SK_ASSIGN_OR_RETURN(const auto file, posix::OpenForWriting(options_, ticket));
    SK_RETURN_IF_ERROR(file->WriteAt(0, AsBytes(contents)));
    SK_RETURN_IF_ERROR(file->Finish());
    return Place(ticket, path, if_exists);
  }

  absl::Status Place(const std::string& from, const std::string& to, IfExists if_exists) override {
    const fs::path folder = FolderOf(to);
    SK_RETURN_IF_ERROR(Sync(folder));
    SK_RETURN_IF_ERROR(SyncAncestors(folder));
    if (if_exists == IfExists::kReplace) InheritAccess(from, to);
    const int error =
        if_exists == IfExists::kReplace ? Replace(from, to) : RenameIfAbsent(from, to);
    return error == 0 ? Sync(folder) : Failure(error, "publish", to);
  }

  absl::Status Swap(const std::string& first, const std::string& second) override {
    InheritAccess(first, second);
    const int error = Call("renameat2", second, [&] {
      return ::renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE);
    });
    if (Unsupported(error)) {
      return absl::UnimplementedError("the file system cannot swap two names in one step");
    }
    if (error == EXDEV || error == EBUSY) return absl::UnimplementedError("it is a mount point");
    return error == 0 ? absl::OkStatus() : Failure(error, "replace", second);
  }

  bool CanShare() const override { return true; }

  absl::Status Share(const std::string& from, const std::string& to) override {
    const auto link = [&] {
      return Call("link", to, [&] { return ::link(from.c_str(), to.c_str()); });
    };
    int error = link();
    if (error == ENOENT) {
      SK_RETURN_IF_ERROR(MakeFolder(FolderOf(to)));
      error = link();
    }
    // On NFS, a request that is repeated because its answer was lost finds the link that it made.
    if (std::error_code ignored; error == EEXIST && fs::equivalent(from, to, ignored)) error = 0;
    if (Unsupported(error) || error == EPERM || error == EXDEV || error == EMLINK) {
      return absl::UnimplementedError("the file system makes no hard link to " + Quoted(from));
    }
    // Whoever put `from` there, such as `cp`, may not have synced it.
    return error == 0 ? Sync(to) : Failure(error, "link", from);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    const int error = Replace(from, to);
    return error == 0 ? absl::OkStatus() : Failure(error, "rename", from);
  }

  absl::Status Remove(const std::string& path) override {
    const int error = Call("unlink", path, [&] { return ::unlink(path.c_str()); });
    return error == 0 || error == ENOENT ? absl::OkStatus() : Failure(error, "remove", path);
  }

  absl::Status RemoveFolder(const std::string& folder) override {
    const int error = Call("rmdir", folder, [&] { return ::rmdir(folder.c_str()); });
    if (error == 0 || error == ENOENT || error == ENOTEMPTY || error == EEXIST) {
      return absl::OkStatus();
    }
    return Failure(error, "remove", folder);
  }

  absl::Status Sync(const std::string& folder) override {
    const posix::Descriptor descriptor(*options_, folder, O_RDONLY | O_NONBLOCK);
    if (!descriptor.is_open()) return Failure(-descriptor.get(), "open", folder);
    const int error = Call("fsync", folder, [&] { return ::fsync(descriptor.get()); });
    // File systems that cannot sync a folder change folders synchronously, or not durably at all.
    return error == 0 || Unsupported(error) ? absl::OkStatus() : Failure(error, "sync", folder);
  }

  absl::Status Link(const std::string& target, const std::string& path) override {
    const int error =
        Call("symlink", path, [&] { return ::symlink(target.c_str(), path.c_str()); });
    if (Unsupported(error) || error == EPERM) {
      return absl::UnimplementedError("the file system has no symbolic links");
    }
    return error == 0 ? absl::OkStatus() : Failure(error, "make the link", path);
  }

  absl::StatusOr<std::string> ReadLink(const std::string& path) override {
    std::string target(PATH_MAX, '\0');
    const int64_t size = posix::Call(*options_, "readlink", path, [&] {
      return ::readlink(path.c_str(), target.data(), target.size());
    });
    if (size >= 0) return target.substr(0, size);
    if (size == -EINVAL) return "";
    return Failure(static_cast<int>(-size), "find", path);
  }

 private:
  // Makes a system call that returns 0 on success. Returns its errno, or 0.
  template <typename Body>
  int Call(std::string_view name, const std::string& path, Body body) const {
    return static_cast<int>(-posix::Call(*options_, name, path, body));
  }

  absl::Status MakeFolder(const fs::path& folder) const {
    const auto make = [&] {
      return Call("mkdir", folder, [&] { return ::mkdir(folder.c_str(), 0777); });
    };
    int error = make();
    if (error == ENOENT && FolderOf(folder) != folder) {
      SK_RETURN_IF_ERROR(MakeFolder(FolderOf(folder)));
      error = make();
    }
    return error == 0 || error == EEXIST ? absl::OkStatus() : Failure(error, "make", folder);
  }

  // Syncs each folder above `folder` that the user could have changed, up to the root of the file
  // system. Any rank, or an earlier save that failed, may have created one of them.
  absl::Status SyncAncestors(const fs::path& folder) {
    std::error_code code;
    fs::path current = fs::canonical(folder, code);
    if (code) return Failure(code.value(), "resolve", folder);
    struct stat start{};
    if (::stat(current.c_str(), &start) != 0) return Failure(errno, "find", current);
    while (current.has_relative_path()) {
      current = current.parent_path();
      struct stat info{};
      if (::stat(current.c_str(), &info) != 0) return Failure(errno, "find", current);
      if (info.st_dev != start.st_dev ||
          ::faccessat(AT_FDCWD, current.c_str(), R_OK | W_OK, AT_EACCESS) != 0) {
        break;
      }
      SK_RETURN_IF_ERROR(Sync(current));
    }
    return absl::OkStatus();
  }

  int Replace(const std::string& from, const std::string& to) const {
    return Call("rename", to, [&] { return ::rename(from.c_str(), to.c_str()); });
  }

  // Renames `from` unless `to` exists, and returns an errno or 0. Tries three ways: renameat2,
  // which local file systems have; a hard link, for NFS; and a check followed by a rename, for FUSE
  // mounts with neither. The last cannot exclude another job that publishes at the same instant.
  int RenameIfAbsent(const std::string& from, const std::string& to) {
    int error = Call("renameat2", to, [&] {
      return ::renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE);
    });
    if (!Unsupported(error)) return error;
    error = Call("link", to, [&] { return ::link(from.c_str(), to.c_str()); });
    // On NFS, a request that is repeated because its answer was lost finds the link that it made.
    if (std::error_code ignored; error == EEXIST && fs::equivalent(from, to, ignored)) error = 0;
    if (error == 0) Remove(from).IgnoreError();
    if (!Unsupported(error) && error != EPERM) return error;
    struct stat info{};
    error = Call("stat", to, [&] { return ::lstat(to.c_str(), &info); });
    if (error == ENOENT) return Replace(from, to);
    return error == 0 ? EEXIST : error;
  }

  posix::SharedOptions options_;
};

}  // namespace

std::shared_ptr<Store> MakePosixStore(PosixOptions options) {
  return std::make_shared<PosixStore>(std::move(options));
}

}  // namespace shardkeep

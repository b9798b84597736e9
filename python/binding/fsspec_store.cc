#include "shardkeep/binding/fsspec_store.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/stores/object_store.h"

namespace shardkeep::python {
namespace {

constexpr std::chrono::seconds kPublishTime(2);

py::bytes BytesOf(std::span<const std::byte> data) {
  return {reinterpret_cast<const char*>(data.data()), data.size()};
}

class FsspecOutput final : public WriteFile {
 public:
  explicit FsspecOutput(Held output) : output_(std::move(output)) {}
  FsspecOutput(const FsspecOutput&) = delete;
  FsspecOutput& operator=(const FsspecOutput&) = delete;
  // Aborts an unfinished upload. A failure to abort is ignored, because the save has an error of
  // its own to report.
  ~FsspecOutput() override {
    if (!finished_) InPython([&] { output_->attr("abort")(); }).IgnoreError();
  }

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) override {
    if (offset != end_) return absl::InternalError("a file of fsspec must be written in order");
    end_ += std::ssize(data);
    return InPython([&] { output_->attr("write")(BytesOf(data)); });
  }

  absl::Status Finish() override {
    absl::Status status = InPython([&] { output_->attr("finish")(); });
    finished_ = status.ok();
    return status;
  }

 private:
  Held output_;
  int64_t end_ = 0;
  bool finished_ = false;
};

class FsspecStore final : public ObjectStore {
 public:
  FsspecStore(Held files, bool has_folders) : files_(std::move(files)), has_folders_(has_folders) {}

  Writing WritingOf(int64_t /*size*/) const override { return {.in_order = true}; }

  absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                    int64_t /*size*/) override {
    Held output;
    SK_RETURN_IF_ERROR(InPython([&] { output = Hold(Call("create", path)); }));
    return std::make_unique<FsspecOutput>(std::move(output));
  }

  // A Publish that has already seen its ticket cannot be stopped, so Retire waits after removing a
  // ticket, to give the published file time to appear.
  absl::Status Retire(const std::string& path, const std::string& tombstone) override {
    SK_RETURN_IF_ERROR(ObjectStore::Retire(path, tombstone));
    if (path.ends_with(kTicketSuffix)) std::this_thread::sleep_for(kPublishTime);
    return absl::OkStatus();
  }

  // fsspec cannot make a write depend on the ticket, so Publish only checks that the ticket exists,
  // before and after the write. If another job retires the ticket in between, Publish notices, but
  // the file has been written.
  absl::Status Publish(const std::string& ticket, const std::string& path,
                       std::string_view contents, IfExists if_exists) override {
    SK_RETURN_IF_ERROR(CheckFree(path, if_exists));
    SK_RETURN_IF_ERROR(Peek(ticket).status());
    absl::Status put = InPython(
        [&] { Call("put", path, BytesOf(AsBytes(contents)), if_exists == IfExists::kReplace); });
    if (!put.ok() && !absl::IsAlreadyExists(put)) {
      const std::scoped_lock lock(mutex_);
      in_doubt_.insert(Normalize(ticket));
    }
    SK_RETURN_IF_ERROR(put);
    SK_RETURN_IF_ERROR(Peek(ticket).status());
    return Remove(ticket);
  }

  absl::Status Place(const std::string& from, const std::string& to, IfExists if_exists) override {
    SK_RETURN_IF_ERROR(CheckFree(to, if_exists));
    SK_RETURN_IF_ERROR(InPython([&] { Call("copy", from, Text(Normalize(to))); }));
    return Remove(from);
  }

  absl::Status Remove(const std::string& path) override {
    return InPython([&] { Call("remove", path); });
  }

  absl::Status RemoveFolder(const std::string& folder) override {
    return InPython([&] { Call("remove_folder", folder); });
  }

 private:
  template <typename... Rest>
  py::object Call(const char* method, const std::string& path, Rest&&... rest) const {
    return files_->attr(method)(Text(Normalize(path)), std::forward<Rest>(rest)...);
  }

  bool HasFolders() const override { return has_folders_; }

  absl::StatusOr<Object> Peek(const std::string& path) override {
    Object object;
    SK_RETURN_IF_ERROR(InPython([&] {
      const py::tuple found = Call("peek", path);
      object.size = found[0].cast<int64_t>();
      object.version = found[1].cast<std::string>();
    }));
    return object;
  }

  absl::Status Read(const std::string& path, const std::string& version, int64_t offset,
                    std::span<std::byte> out) override {
    return InPython([&] {
      const py::bytes data = Call("read", path, Text(version), offset, offset + std::ssize(out));
      std::ranges::copy(AsBytes(std::string_view(data)).first(out.size()), out.begin());
    });
  }

  absl::StatusOr<std::vector<std::string>> Names(const std::string& folder,
                                                 bool /*just_one*/) override {
    std::vector<std::string> names;
    SK_RETURN_IF_ERROR(InPython([&] {
      for (const py::handle name : Call("names", folder)) names.push_back(Utf8(name));
    }));
    return names;
  }

  absl::Status Put(const std::string& path, std::span<const std::byte> data) override {
    return InPython([&] { Call("put", path, BytesOf(data), true); });
  }

  // Refuses to revoke a ticket whose Publish failed. The failed request may still arrive, so the
  // save must not clear its files at once.
  absl::Status Revoke(const std::string& path, const Object& /*object*/) override {
    const std::scoped_lock lock(mutex_);
    if (in_doubt_.erase(path) == 0) return absl::OkStatus();
    return absl::UnavailableError("the save of " + Quoted(path) + " may yet commit");
  }

  Held files_;
  const bool has_folders_;
  std::mutex mutex_;
  // The tickets whose Publish failed, and may yet take effect.
  std::set<std::string> in_doubt_;
};

}  // namespace

std::shared_ptr<Store> MakeFsspecStore(py::object files) {
  const bool has_folders = files.attr("has_folders").cast<bool>();
  return std::make_shared<FsspecStore>(Hold(std::move(files)), has_folders);
}

}  // namespace shardkeep::python

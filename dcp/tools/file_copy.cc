#include "shardkeep/dcp/tools/file_copy.h"

#include <atomic>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/writer.h"

namespace shardkeep {
namespace {

// Adds the buffer of a file that starts at `offset` to the file's hash. Thread-safe.
void AddBuffer(int64_t offset, std::span<const std::byte> data, WideHash& hash) {
  const WideHash part = WideHashOf(data, offset);
  std::atomic_ref(hash.low) += part.low;
  std::atomic_ref(hash.high) += part.high;
}

// A file that is one record.
class RawFile final : public OutputFile {
 public:
  RawFile(std::string name, int64_t size, WideHash& hash)
      : name_(std::move(name)), record_{.size = size}, hash_(hash) {}

  std::string name() const override { return name_; }
  int64_t size() const override { return record_.size; }
  std::span<const Record> records() const override { return {&record_, 1}; }
  void Digest(Range bytes, const std::byte* data) override {
    AddBuffer(bytes.start, std::span(data, bytes.size()), hash_);
  }

 private:
  std::string name_;
  Record record_;
  WideHash& hash_;
};

}  // namespace

absl::StatusOr<WideHash> CopyFile(const Location& from, const Location& to, Workers& workers) {
  SK_ASSIGN_OR_RETURN(const std::unique_ptr<ReadFile> file, from.store().Open(from.path()));
  const auto read = [&](std::span<const Fragment> fragments, Reuse /*reuse*/) {
    for (const auto& [record, bytes, out] : fragments) {
      const Caching caching =
          file->IsCached(bytes.start, bytes.size()) ? Caching::kUse : Caching::kBypass;
      SK_RETURN_IF_ERROR(file->ReadAt(bytes.start, std::span(out, bytes.size()), caching));
    }
    return absl::OkStatus();
  };
  const RecordSource source{.fill = read, .reads_files = true};
  WideHash hash;
  OutputFiles files;
  files.push_back(std::make_unique<RawFile>(to.Name(), file->size(), hash));
  FileWriter writer(to.Parent(), std::move(files), source, workers);
  writer.Dismiss();
  writer.InheritAccessFrom(from.Resolved().path());
  SK_RETURN_IF_ERROR(writer.WriteAll());
  return hash;
}

absl::StatusOr<WideHash> HashOfFile(const Location& file, Workers& workers) {
  SK_ASSIGN_OR_RETURN(const std::unique_ptr<ReadFile> opened, file.store().Open(file.path()));
  WideHash hash;
  const auto add = [&](int64_t task) {
    const Buffer buffer;
    const int64_t offset = task * kBufferSize;
    const std::span<std::byte> data = buffer.first(std::min(kBufferSize, opened->size() - offset));
    SK_RETURN_IF_ERROR(opened->ReadAt(offset, data, Caching::kBypass));
    AddBuffer(offset, data, hash);
    workers.Advance(std::ssize(data));
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(workers.ForEach(CeilDiv(opened->size(), kBufferSize), 1, add));
  return hash;
}

}  // namespace shardkeep

#include "shardkeep/dcp/save/shared_file.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

// Each save checks this fraction of a shared file, and at least so many bytes.
constexpr int64_t kSavesForOneCheck = 128;
constexpr int64_t kLeastChecked = 1 << 20;

absl::StatusOr<std::unique_ptr<ReadFile>> OpenOfSize(const Location& path, int64_t size) {
  SK_ASSIGN_OR_RETURN(std::unique_ptr<ReadFile> file, path.store().Open(path.path()));
  if (file->size() == size) return file;
  return absl::DataLossError(absl::StrCat("it has ", file->size(), " bytes, and not ", size));
}

}  // namespace

absl::Status CheckData(ReadFile& file, FooterReader& footer, Range bytes, Workers& workers) {
  return workers.ForEach(CeilDiv(bytes.size(), kBufferSize), 1, [&](int64_t task) -> absl::Status {
    const Buffer buffer;
    const int64_t offset = bytes.start + task * kBufferSize;
    const std::span<std::byte> data = buffer.first(std::min(kBufferSize, bytes.stop - offset));
    SK_RETURN_IF_ERROR(file.ReadAt(offset, data, Caching::kBypass));
    SK_ASSIGN_OR_RETURN(const std::optional<Range> block, footer.FindDamage(file, offset, data));
    if (!block) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("the checksum of bytes ", block->start, " to ",
                                            block->stop - 1, " does not match"));
  });
}

absl::StatusOr<SharedFile> SharedFile::Open(const Location& folder, uint64_t save_id,
                                            const ShardFile& row) {
  SharedFile shared(folder / ShardName(save_id, row), row);
  SK_ASSIGN_OR_RETURN(const auto file, OpenOfSize(shared.path_, row.size));
  SK_ASSIGN_OR_RETURN(shared.footer_, FooterReader::Open(*file, save_id, row));
  SK_ASSIGN_OR_RETURN(shared.records_, shared.footer_->AllRecords(*file));
  return shared;
}

absl::StatusOr<bool> SharedFile::WasTouched() const {
  Store& store = path_.store();
  if (store.HoldsObjects()) return false;
  SK_ASSIGN_OR_RETURN(const FileInfo file, store.Stat(path_.path()));
  SK_ASSIGN_OR_RETURN(const FileInfo index, store.Stat((path_.Parent() / kIndexName).path()));
  return file.time != 0 && file.time >= index.time;
}

absl::StatusOr<int64_t> SharedFile::CheckSome(const Location& copy, Workers& workers) {
  SK_ASSIGN_OR_RETURN(const bool touched, WasTouched());
  const int64_t size = row_.data_size;
  const int64_t amount =
      touched ? size : RoundUp(std::max(size / kSavesForOneCheck, kLeastChecked), kLargestBlock);
  const int64_t start = amount >= size ? 0 : RoundDown(row_.checked, kLargestBlock);
  const int64_t stop = std::min(start + amount, size);
  SK_ASSIGN_OR_RETURN(const auto file, OpenOfSize(copy, row_.size));
  workers.WillRead(copy.store());
  SK_RETURN_IF_ERROR(CheckData(*file, *footer_, {start, stop}, workers));
  return stop == size ? 0 : stop;
}

absl::StatusOr<int64_t> SharedFile::Adopt(const Location& to, Workers& workers) {
  absl::Status shared = to.store().Share(path_.path(), to.path());
  if (absl::IsUnimplemented(shared)) return shared;
  absl::StatusOr<int64_t> checked = shared.ok() ? CheckSome(to, workers) : shared;
  // A file that stays is in no index, and goes when its checkpoint does.
  if (!checked.ok()) to.store().Remove(to.path()).IgnoreError();
  return checked;
}

}  // namespace shardkeep

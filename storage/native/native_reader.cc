#include "shardkeep/storage/native/native_reader.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/native/footer.h"

namespace shardkeep {
namespace {

class NativeCheckpoint final : public CheckpointReader {
 public:
  NativeCheckpoint(Summary summary, std::vector<ShardFile> files)
      : CheckpointReader(std::move(summary)), files_(std::move(files)), footers_(files_.size()) {}

  absl::StatusOr<Extent> Locate(int entry, int part, const Piece& piece) override {
    const Entry& described = catalog().entries[entry];
    const Homes homes = HomesOf(piece.rank, entry);
    if (homes.empty()) {
      return absl::DataLossError(absl::StrCat(Quoted((summary().folder / kIndexName).path()),
                                              " is damaged: it lists no file of rank ", piece.rank,
                                              ", which wrote ", Quoted(described.path)));
    }
    for (const int file : homes) {
      SK_ASSIGN_OR_RETURN(const Record* record, FindIn(file, entry, part, piece.box));
      if (record != nullptr) return Extent{file, record->offset, record->size};
    }
    return Lacks(homes.back(), entry, piece.box);
  }

  absl::StatusOr<std::vector<Record>> Audit(int file) override {
    SK_ASSIGN_OR_RETURN(const Opened opened, OpenFooter(file));
    auto records = opened.footer->AllRecords(*opened.handle);
    if (!records.ok()) return Blame(file, records.status());
    const int rank = files_[file].rank;
    int64_t expected = 0;
    for (const Write& write : WritesOf(catalog(), rank)) {
      const Homes homes = HomesOf(rank, write.entry);
      if (homes.empty()) return Locate(write.entry, 0, {rank, write.box}).status();
      if (std::ranges::count(homes, file) == 0) continue;
      SK_ASSIGN_OR_RETURN(const Record* record, FindIn(file, write.entry, 0, write.box));
      // Damage to another file is left to the audit of that file.
      const auto may_have_it = [&](int other) {
        const absl::StatusOr<const Record*> found = FindIn(other, write.entry, 0, write.box);
        return !found.ok() || *found != nullptr;
      };
      if (record != nullptr) {
        ++expected;
      } else if (file == homes.back() && std::ranges::none_of(homes, may_have_it)) {
        return Lacks(file, write.entry, write.box);
      }
    }
    const auto unknown = [&](const Record& record) {
      return record.entry >= std::ssize(catalog().entries) ||
             (record.part != 0 && catalog().entries[record.entry].kind != EntryKind::kPerRank);
    };
    if (std::ranges::count(*records, 0, &Record::part) != expected ||
        std::ranges::any_of(*records, unknown)) {
      return Blame(file, absl::DataLossError("it has pieces that the index does not list"));
    }
    return records;
  }

  absl::StatusOr<int64_t> BlockSize(int file) override {
    SK_ASSIGN_OR_RETURN(const Opened opened, OpenFooter(file));
    return opened.footer->block_size();
  }

  absl::StatusOr<std::optional<Range>> FindDamage(int file, int64_t offset,
                                                  std::span<const std::byte> data) override {
    SK_ASSIGN_OR_RETURN(const Opened opened, OpenFooter(file));
    auto damage = opened.footer->FindDamage(*opened.handle, offset, data);
    if (!damage.ok()) return Blame(file, damage.status());
    return damage;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::unique_ptr<FooterReader> footer;
  };
  struct Opened {
    std::shared_ptr<ReadFile> handle;
    FooterReader* footer;
  };

  using Homes = absl::InlinedVector<int, 4>;

  // Returns the files in which `rank` may have put its pieces of `entry`, in the order to look in.
  Homes HomesOf(int rank, int entry) const {
    Homes homes;
    const auto own = std::ranges::equal_range(files_, rank, {}, &ShardFile::rank);
    for (auto file = own.end(); file != own.begin();) {
      --file;
      if (entry >= file->entries.start && entry < file->entries.stop)
        homes.push_back(static_cast<int>(file - files_.begin()));
    }
    return homes;
  }

  absl::Status Lacks(int file, int entry, const Box& box) const {
    return Blame(
        file, absl::DataLossError(absl::StrCat("it lacks ", Quoted(catalog().entries[entry].path),
                                               " ", ToString(box))));
  }

  // Returns the record that `file` has of a piece, or null if it has none.
  absl::StatusOr<const Record*> FindIn(int file, int entry, int part, const Box& box) {
    SK_ASSIGN_OR_RETURN(const Opened opened, OpenFooter(file));
    const auto found = opened.footer->Find(*opened.handle, entry, part, box.offset);
    if (!found.ok()) return Blame(file, found.status());
    const Record* record = *found;
    const Entry& described = catalog().entries[entry];
    if (record != nullptr &&
        (record->box != box || (described.kind == EntryKind::kTensor &&
                                record->size != box.Volume() * SizeOf(described.dtype)))) {
      return Lacks(file, entry, box);
    }
    return record;
  }

  absl::StatusOr<Opened> OpenFooter(int file) {
    SK_ASSIGN_OR_RETURN(std::shared_ptr<ReadFile> handle, Handle(file));
    Slot& slot = footers_[file];
    const std::scoped_lock lock(slot.mutex);
    if (slot.footer == nullptr) {
      auto footer = FooterReader::Open(*handle, summary().id, files_[file]);
      if (!footer.ok()) return Blame(file, footer.status());
      slot.footer = *std::move(footer);
    }
    return Opened{std::move(handle), slot.footer.get()};
  }

  std::vector<ShardFile> files_;
  std::vector<Slot> footers_;
};

// Checks that the tensors fit in the files, so that a small index cannot make a reader allocate
// more memory than the files could fill.
absl::Status CheckSizes(const Catalog& catalog, const std::vector<ShardFile>& files) {
  absl::int128 unaccounted = 0;
  for (const Entry& entry : catalog.entries) {
    if (entry.tied_to < 0)
      unaccounted += absl::int128(entry.bytes()) * entry.copies->layouts.size();
  }
  for (const ShardFile& file : files) unaccounted -= file.data_size;
  if (unaccounted > 0) return absl::DataLossError("its tensors are larger than its files");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenNative(const Location& folder,
                                                             const Index& index) {
  auto catalog = DecodeCatalog(index.catalog);
  SK_RETURN_IF_ERROR(Within(Quoted((folder / kIndexName).path()) + " is damaged",
                            catalog.ok() ? CheckSizes(*catalog, index.files) : catalog.status()));
  CheckpointReader::Summary summary{.format = "native",
                                    .folder = folder,
                                    .id = index.save_id,
                                    .has_checksums = true,
                                    .catalog = *std::move(catalog),
                                    .run = index.run};
  summary.files.reserve(index.files.size());
  for (const ShardFile& file : index.files) {
    summary.files.push_back({ShardName(index.save_id, file), file.size, file.data_size, file.rank});
  }
  return std::make_unique<NativeCheckpoint>(std::move(summary), index.files);
}

}  // namespace shardkeep

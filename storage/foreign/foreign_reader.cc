#include "shardkeep/storage/foreign/foreign_reader.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// The block size of the derived file: the size of the largest element, so that every block holds
// whole elements.
constexpr int64_t kDerivedBlock = 16;
// The most bytes that a checkpoint's leaves may add up to. An expanded view can claim any size, and
// no model comes near this limit.
constexpr int64_t kLargestState = int64_t{1} << 48;
// The most files that CheckOneVersion opens again to see that no other save has replaced them.
constexpr int64_t kMostFilesRechecked = 32;

}  // namespace

class ForeignReader::DerivedFile final : public ReadFile {
 public:
  explicit DerivedFile(ForeignReader& checkpoint) : checkpoint_(checkpoint) {}

  int64_t size() const override { return checkpoint_.derived_size_; }
  bool IsCached(int64_t /*offset*/, int64_t /*size*/) override { return false; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching /*caching*/) override {
    std::vector<Slot>& slots = checkpoint_.slots_;
    const int64_t stop = offset + std::ssize(out);
    const auto end_of = [](const Slot& slot) { return slot.bytes.stop; };
    for (auto slot = std::ranges::upper_bound(slots, offset, {}, end_of);
         slot != slots.end() && slot->bytes.start < stop; ++slot) {
      const Range part{std::max(offset, slot->bytes.start), std::min(stop, slot->bytes.stop)};
      SK_RETURN_IF_ERROR(checkpoint_.Derive(*slot, part.start - slot->bytes.start,
                                            out.subspan(part.start - offset, part.size())));
    }
    return absl::OkStatus();
  }

 private:
  ForeignReader& checkpoint_;
};

ForeignReader::ForeignReader(std::string format, Location folder)
    : CheckpointReader({.format = std::move(format), .folder = std::move(folder)}) {
  // dcp.load fills the live state_dict, so load_state_dict sees the live versions, and not none.
  quirks().lacks_versions = summary().format != "dcp";
}

absl::StatusOr<int> ForeignReader::AddFile(const std::string& name) {
  if (!StaysInFolder(name)) {
    return absl::DataLossError(absl::StrCat(Quoted(summary().folder.path()), " names ",
                                            Quoted(name),
                                            ", which is not a file of its own folder"));
  }
  const Location location = summary().folder / (subfolder_ + name);
  SK_ASSIGN_OR_RETURN(std::unique_ptr<ReadFile> opened, OpenListed(location));
  // Only a small file is worth a read to find out.
  if (opened->size() < kIoAlignment) SK_RETURN_IF_ERROR(RefuseLfsPointer(*opened, location.path()));
  const int file = static_cast<int>(summary().files.size());
  mutable_summary().files.push_back(
      {subfolder_ + name, opened->size(), opened->size(), file, false, opened->version()});
  checkers_.emplace_back();
  WatchForReplacement(location.path(), *opened);
  // Data is read through the handle that the header was, in case the file is replaced meanwhile.
  Keep(file, std::move(opened));
  return file;
}

void ForeignReader::WatchForReplacement(std::string path, const ReadFile& file) {
  watched_.emplace_back(std::move(path), file.identity());
}

// If the files that were opened first are still in place after the last was opened, then no folder
// was swapped in between.
absl::Status ForeignReader::CheckOneVersion() const {
  Store& store = summary().folder.store();
  const int64_t count = std::min(std::ssize(watched_), kMostFilesRechecked);
  return InParallel(count, RequestsAtOnce(store), [&](int64_t i) {
    const auto& [path, identity] = watched_[i];
    const auto again = store.Open(path);
    SK_RETURN_IF_ERROR(IgnoreAbsence(again.status()));
    return again.ok() && (*again)->identity() == identity ? absl::OkStatus() : Replaced(path);
  });
}

void ForeignReader::AddChecker(int file, Checker checker) {
  checkers_[file].push_back(std::move(checker));
  mutable_summary().has_crcs = true;
}

void ForeignReader::AddToId(uint64_t hash) { AppendFixed64(hash, id_); }

// Two fine-tunes of a model have the same header, so some of the data goes into the id too.
absl::Status ForeignReader::AddSamplesToId(int file) {
  constexpr int64_t kSamples = 16;
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, Handle(file));
  const int64_t size = std::min(handle->size(), kIoAlignment);
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t offset = (handle->size() - size) / kSamples * i;
    SK_ASSIGN_OR_RETURN(const std::string sample,
                        ReadString(*handle, handle->size() - size - offset, size));
    AddToId(Checksum(sample));
  }
  return absl::OkStatus();
}

void ForeignReader::AddSlot(Shard shard, std::string value, int64_t size) {
  const int64_t start = derived_size_;
  derived_size_ = std::min(start + RoundUp(size, kDerivedBlock), 2 * kLargestState);
  slots_.push_back({static_cast<int>(catalog().entries.size()),
                    std::move(shard),
                    std::move(value),
                    {start, start + size}});
}

absl::Status ForeignReader::AddTensor(Path path, DType dtype, Dims shape,
                                      std::vector<std::vector<Shard>> copies,
                                      const std::string& identity) {
  std::vector<Entry>& entries = building().entries;
  if (!identity.empty()) {
    const auto [first, added] = entry_with_identity_.try_emplace(identity, entries.size());
    if (!added) {
      Entry alias = entries[first->second];
      alias.path = std::move(path);
      alias.tied_to = first->second;
      entries.push_back(std::move(alias));
      return absl::OkStatus();
    }
  }
  SK_RETURN_IF_ERROR(Within(Quoted(path), AsDamage(CheckShape(shape))));
  Copies layouts;
  std::vector<Shard> shards;
  for (std::vector<Shard>& copy : copies) {
    const int first_rank = copy.empty() ? 0 : copy[0].piece.rank;
    std::vector<Piece> pieces;
    for (Shard& shard : copy) {
      if (std::ranges::count(shard.piece.box.shape, 0) > 0) continue;
      pieces.push_back(shard.piece);
      shards.push_back(std::move(shard));
    }
    if (Volume(shape) == 0 ? pieces.empty()
                           : pieces.size() == 1 && pieces[0].box == Box::Whole(shape)) {
      layouts.layouts.emplace_back(pieces.empty() ? first_rank : pieces[0].rank);
      continue;
    }
    auto table = BoxTable::Create(shape, std::move(pieces));
    if (!table.ok()) return Within(Quoted(path), AsDamage(table.status()));
    layouts.layouts.emplace_back(*std::move(table));
  }

  std::ranges::sort(shards, [](const Shard& a, const Shard& b) {
    return std::tie(a.piece.rank, a.piece.box.offset) < std::tie(b.piece.rank, b.piece.box.offset);
  });
  for (Shard& shard : shards) {
    const int64_t size = shard.piece.box.Volume() * SizeOf(dtype);
    AddSlot(std::move(shard), "", size);
  }
  const bool simple = layouts.layouts.size() == 1 && layouts.layouts[0].is_whole();
  std::shared_ptr<const Copies> own;
  std::shared_ptr<const Copies>& shared =
      simple ? whole_on_rank_[layouts.layouts[0].lowest_rank()] : own;
  if (shared == nullptr) shared = std::make_shared<Copies>(std::move(layouts));
  entries.push_back(
      {.path = std::move(path), .dtype = dtype, .shape = std::move(shape), .copies = shared});
  return absl::OkStatus();
}

void ForeignReader::AddValue(Path path, std::vector<std::pair<int, std::string>> copies) {
  Copies layouts;
  for (auto& [rank, value] : copies) {
    layouts.layouts.emplace_back(rank);
    const int64_t size = std::ssize(value);
    AddSlot({.piece = {rank}}, std::move(value), size);
  }
  building().entries.push_back({.path = std::move(path),
                                .kind = EntryKind::kValue,
                                .copies = std::make_shared<Copies>(std::move(layouts))});
}

void ForeignReader::AddNotes(std::vector<Note> notes) {
  for (Note& note : notes) {
    if (noted_.emplace(Dotted(note.path), note.topic).second) {
      building().notes.push_back(std::move(note));
    }
  }
}

void ForeignReader::MarkInterchangeable(size_t first) {
  for (Entry& entry : std::span(building().entries).subspan(first)) {
    entry.interchangeable = entry.kind == EntryKind::kTensor && entry.differs();
  }
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> ForeignReader::Finish(
    std::unique_ptr<ForeignReader> checkpoint) {
  if (checkpoint->watched_.size() > 1) SK_RETURN_IF_ERROR(checkpoint->CheckOneVersion());
  Summary& summary = checkpoint->mutable_summary();
  absl::Status status = AsDamage(MakeTree(summary.catalog.entries));
  if (checkpoint->derived_size_ > kLargestState) {
    status = absl::DataLossError("its tensors claim more than " + HumanBytes(kLargestState));
  }
  const std::string path =
      summary.files.size() == 1 ? checkpoint->PathOf(0) : summary.folder.path();
  SK_RETURN_IF_ERROR(Within(Quoted(path) + " is damaged", status));
  summary.id = Checksum(checkpoint->id_);
  std::string identities;
  for (const auto& file : std::exchange(checkpoint->watched_, {})) {
    absl::StrAppend(&identities, file.second, "\n");
  }
  summary.stamp = Checksum(identities);
  summary.files.push_back(
      {.size = checkpoint->derived_size_, .data_size = checkpoint->derived_size_, .derived = true});
  checkpoint->entry_with_identity_ = {};
  checkpoint->noted_ = {};
  return checkpoint;
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> ForeignReader::Make(
    std::string format, Location folder, absl::FunctionRef<absl::Status(ForeignReader&)> add) {
  auto checkpoint = std::make_unique<ForeignReader>(std::move(format), std::move(folder));
  const absl::Status added = add(*checkpoint);
  // A save that replaces the files meanwhile looks like damage, because the old index does not fit
  // the new files. Report that as a replacement.
  if (absl::IsDataLoss(added)) SK_RETURN_IF_ERROR(checkpoint->CheckOneVersion());
  SK_RETURN_IF_ERROR(added);
  return Finish(std::move(checkpoint));
}

absl::StatusOr<std::shared_ptr<ReadFile>> ForeignReader::OpenDerived() {
  return std::make_shared<DerivedFile>(*this);
}

absl::StatusOr<std::shared_ptr<ReadFile>> ForeignReader::Unpacked(int file, const Packed& run,
                                                                  bool shared) {
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, Handle(file));
  return unpacked_.Get(file, *handle, run, shared);
}

absl::StatusOr<std::shared_ptr<ReadFile>> ForeignReader::SourceOf(int file,
                                                                  const StoredElements& stored) {
  const Packed& run = stored.storage;
  if (run.compression == Compression::kStored) return Handle(file);
  const int64_t size = Volume(stored.shape) * SizeOf(stored.dtype);
  return Unpacked(file, run, run.compression == Compression::kDeflate && size < run.most);
}

absl::Status ForeignReader::BlameKey(const Slot& slot, const absl::Status& status) const {
  return Blame(slot.shard.file, Within(Quoted(catalog().entries[slot.entry].path), status));
}

absl::StatusOr<StoredElements> ForeignReader::Find(Slot& slot) {
  std::unique_lock lock(found_mutex_);
  if (slot.found) return *slot.found;
  lock.unlock();
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, Handle(slot.shard.file));
  absl::StatusOr<StoredElements> found = slot.shard.find(*handle, *this);
  if (!found.ok()) return BlameKey(slot, found.status());
  const Entry& entry = catalog().entries[slot.entry];
  if (found->dtype != entry.dtype || found->shape != slot.shard.piece.box.shape) {
    return BlameKey(
        slot, absl::DataLossError(absl::StrCat(
                  "it has ", Describe(entry.kind, found->dtype, found->shape), " in place of ",
                  Describe(entry.kind, entry.dtype, slot.shard.piece.box.shape))));
  }
  if (const Packed& storage = found->storage;
      storage.compression == Compression::kStored && storage.crc != 0) {
    const CrcLedger::Storage whole{slot.shard.file, storage.bytes, storage.crc, slot.entry};
    crcs().Expect(whole);
    if (!found->IsPlain()) {
      const int64_t start = storage.bytes.start + found->start;
      crcs().NoteUse(whole, {start, start + found->Span()});
    }
  }
  lock.lock();
  slot.found = *found;
  return found;
}

absl::Status ForeignReader::Derive(Slot& slot, int64_t offset, std::span<std::byte> out) {
  if (out.empty()) return absl::OkStatus();
  if (!slot.shard.find) {
    slot.value.copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
    return absl::OkStatus();
  }
  SK_ASSIGN_OR_RETURN(const StoredElements stored, Find(slot));
  const bool packed = stored.storage.compression != Compression::kStored;
  const auto source = SourceOf(slot.shard.file, stored);
  if (!source.ok()) return packed ? BlameKey(slot, source.status()) : source.status();
  const int64_t size = SizeOf(stored.dtype);
  return BlameKey(
      slot, Gather(stored, **source, {offset / size, (offset + std::ssize(out)) / size}, out));
}

absl::StatusOr<Extent> ForeignReader::Locate(int entry, int /*part*/, const Piece& piece) {
  const auto name_of = [](const Slot& slot) {
    return std::tie(slot.entry, slot.shard.piece.rank, slot.shard.piece.box.offset);
  };
  const auto wanted = std::tie(std::as_const(entry), piece.rank, piece.box.offset);
  const auto slot = std::ranges::lower_bound(slots_, wanted, std::less<>(), name_of);
  if (slot == slots_.end() || name_of(*slot) != wanted) {
    return absl::InternalError("no such piece of " + Quoted(catalog().entries.at(entry).path));
  }
  if (slot->shard.find) {
    SK_ASSIGN_OR_RETURN(const StoredElements stored, Find(*slot));
    if (stored.IsPlain()) {
      return Extent{slot->shard.file, stored.storage.bytes.start + stored.start,
                    slot->bytes.size()};
    }
  }
  return Extent{static_cast<int>(summary().stored_files().size()), slot->bytes.start,
                slot->bytes.size()};
}

absl::StatusOr<std::vector<Record>> ForeignReader::Audit(int file) {
  std::vector<Record> records;
  for (Slot& slot : slots_) {
    if (slot.shard.file != file || !slot.shard.find) continue;
    SK_ASSIGN_OR_RETURN(const Extent extent, Locate(slot.entry, 0, slot.shard.piece));
    if (extent.file != file) continue;
    records.push_back({slot.entry, 0, slot.shard.piece.box, extent.size, extent.offset});
  }
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, Handle(file));
  for (const Checker& check : checkers_[file])
    SK_RETURN_IF_ERROR(Blame(file, check(*handle, *this)));
  return records;
}

absl::StatusOr<int64_t> ForeignReader::BlockSize(int file) {
  return summary().files[file].derived ? kDerivedBlock : kIoAlignment;
}

absl::StatusOr<std::optional<Range>> ForeignReader::FindDamage(
    int /*file*/, int64_t /*offset*/, std::span<const std::byte> /*data*/) {
  return std::nullopt;
}

bool StaysInFolder(const std::string& name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string::npos;
}

absl::Status Misplaced(const Location& folder,
                       const std::pair<const std::string, std::string>& home) {
  return absl::DataLossError(absl::StrCat(Quoted((folder / home.second).path()), " lacks tensor ",
                                          Quoted(home.first), ", which the index places there"));
}

}  // namespace shardkeep

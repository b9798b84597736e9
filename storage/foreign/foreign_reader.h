// The CheckpointReader of every foreign checkpoint. OpenCheckpoint and folders/trainer_parts.cc
// create one, and the formats' readers in torch/, hugging_face/ and deepspeed/ add files and leaves
// to it.
//
// The engine reads only byte ranges of files, with the elements in row-major order. Whatever is not
// stored that way, such as a plain value or a transposed or compressed tensor, is presented as a
// range of one more file, the "derived file". That file is in no store: its bytes are computed as
// they are read.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/foreign/decompression_cache.h"
#include "shardkeep/storage/foreign/stored_elements.h"

namespace shardkeep {

class ForeignReader final : public CheckpointReader {
 public:
  // Returns where a piece's elements are in `file`. A finder is called only when the elements are
  // wanted, and ForeignReader keeps the answer. Several threads may call one at the same time.
  using Finder =
      std::function<absl::StatusOr<StoredElements>(ReadFile& file, ForeignReader& checkpoint)>;
  // Checks stored bytes of `file` against the format's own CRCs. Audit calls the checkers.
  using Checker = std::function<absl::Status(ReadFile& file, ForeignReader& checkpoint)>;

  // A piece of a tensor, the number of the file that has it, and how to find it in that file.
  struct Shard {
    Piece piece;
    int file = 0;
    Finder find;
  };

  // Returns a finder for elements whose place is already known.
  static Finder At(StoredElements elements) {
    return [elements = std::move(elements)](ReadFile& /*file*/, ForeignReader& /*checkpoint*/) {
      return elements;
    };
  }

  // The functions from here to Finish build the reader. Until Finish has been called, only one
  // thread may use the reader, and it must not call the overrides of CheckpointReader.

  ForeignReader(std::string format, Location folder);

  // Makes later calls of AddFile look in `subfolder`, which is relative to the checkpoint's folder
  // and is empty or ends in a slash. Returns the previous subfolder.
  std::string Enter(std::string subfolder) {
    return std::exchange(subfolder_, std::move(subfolder));
  }
  // Returns the folder in which AddFile looks.
  Location CurrentFolder() const {
    return subfolder_.empty() ? summary().folder : summary().folder / subfolder_;
  }
  // Raises the catalog's world size, if needed, so that it includes `rank`.
  void AddRank(int rank) { building().world_size = std::max(building().world_size, rank + 1); }
  FormatQuirks& quirks() { return building().quirks; }

  // Records the identity of an open file, so that Finish can check that the file has not been
  // replaced. AddFile does this itself. Call it for a file that only lists the others, such as a
  // Hugging Face index.
  void WatchForReplacement(std::string path, const ReadFile& file);

  // Opens a file of the current subfolder, adds it to the checkpoint, and returns its number.
  // `name` need not be trusted: it may have been read from another file. Returns DataLoss if the
  // file is missing or the name leads out of the folder, and NotFound if the file is a Git LFS
  // pointer.
  absl::StatusOr<int> AddFile(const std::string& name);
  void AddChecker(int file, Checker checker);
  // Mixes `hash` into the checkpoint's id. Pass something that differs between checkpoints of the
  // same structure.
  void AddToId(uint64_t hash);
  // Mixes 16 small samples of the file's bytes into the checkpoint's id.
  absl::Status AddSamplesToId(int file);

  // Adds a tensor entry. Each element of `copies` is one copy of the tensor: the shards that tile
  // it, or one shard that is all of it. A tensor with the same non-empty `identity` as an earlier
  // one is tied to that one, and its own `copies` are ignored.
  absl::Status AddTensor(Path path, DType dtype, Dims shape, std::vector<std::vector<Shard>> copies,
                         const std::string& identity = "");
  // Adds a plain value. Each element of `copies` is a rank and its serialized Value message.
  void AddValue(Path path, std::vector<std::pair<int, std::string>> copies);
  // Adds notes to the catalog. Of two notes with the same dotted name and topic, the first is kept.
  void AddNotes(std::vector<Note> notes);
  // Lets a load take the lowest rank's copy of a tensor whose copies differ. Applies to the entries
  // from number `first` to the last one added so far.
  void MarkInterchangeable(size_t first);

  // Validates the catalog, and returns the reader ready for use. Returns Aborted if one of the
  // files has been replaced since it was added.
  static absl::StatusOr<std::unique_ptr<CheckpointReader>> Finish(
      std::unique_ptr<ForeignReader> checkpoint);
  // Creates a reader, calls `add` to fill it, and returns the result of Finish.
  static absl::StatusOr<std::unique_ptr<CheckpointReader>> Make(
      std::string format, Location folder, absl::FunctionRef<absl::Status(ForeignReader&)> add);

  // Returns a file with the decompressed contents of the byte range `run`. `shared` says that other
  // tensors lie in that range too, so that the contents stay cached.
  absl::StatusOr<std::shared_ptr<ReadFile>> Unpacked(int file, const Packed& run,
                                                     bool shared = false);
  // Returns the `source` that Gather needs for these elements: the file itself, or the decompressed
  // contents of their storage.
  absl::StatusOr<std::shared_ptr<ReadFile>> SourceOf(int file, const StoredElements& stored);

  absl::StatusOr<Extent> Locate(int entry, int part, const Piece& piece) override;
  absl::StatusOr<std::vector<Record>> Audit(int file) override;
  absl::StatusOr<int64_t> BlockSize(int file) override;
  absl::StatusOr<std::optional<Range>> FindDamage(int file, int64_t offset,
                                                  std::span<const std::byte> data) override;

 private:
  class DerivedFile;

  // One stored piece of a tensor, or one copy of a plain value.
  struct Slot {
    int entry = 0;
    Shard shard;
    // The serialized plain value. Used only if `shard.find` is null.
    std::string value;
    // The slot's range in the derived file. Every slot has one, even if it is read from its own
    // file.
    Range bytes;
    // The result of `shard.find`, once that has been called.
    std::optional<StoredElements> found;
  };

  absl::StatusOr<std::shared_ptr<ReadFile>> OpenDerived() override;

  // Returns Aborted if one of the first files in `watched_` has been replaced or removed.
  absl::Status CheckOneVersion() const;
  Catalog& building() { return mutable_summary().catalog; }
  // Adds a slot of `size` bytes for the entry that is about to be added.
  void AddSlot(Shard shard, std::string value, int64_t size);
  // Returns where the slot's elements are, calling its finder if that is not known yet.
  absl::StatusOr<StoredElements> Find(Slot& slot);
  // Fills `out` with the slot's bytes from `offset` on. The range must be whole elements.
  absl::Status Derive(Slot& slot, int64_t offset, std::span<std::byte> out);
  // Names the slot's key in an error, and in a DataLoss error its file too.
  absl::Status BlameKey(const Slot& slot, const absl::Status& status) const;

  // All slots, sorted by entry, then by rank, then by the offset of the box.
  std::vector<Slot> slots_;
  // The checkers of each file, by the file's number.
  std::vector<std::vector<Checker>> checkers_;
  absl::flat_hash_map<std::string, int> entry_with_identity_;
  // For each rank, the Copies object of the tensors that are whole on that rank alone.
  absl::flat_hash_map<int, std::shared_ptr<const Copies>> whole_on_rank_;
  // The dotted name and the topic of each note that has been added.
  absl::flat_hash_set<std::pair<std::string, std::string>> noted_;
  std::string subfolder_;
  std::string id_;
  // The path and the identity of each file that has been opened, in order.
  std::vector<std::pair<std::string, std::string>> watched_;
  // The size of the derived file so far. It stops growing at a size that Finish refuses, so that
  // the sum cannot overflow.
  int64_t derived_size_ = 0;

  // Guards Slot::found of every slot.
  std::mutex found_mutex_;
  DecompressionCache unpacked_;
};

// Returns whether `name` is a plain file name, which cannot lead out of its folder. Use it for
// names that are read from an index.
bool StaysInFolder(const std::string& name);

// Returns the error for a tensor that is not in the file that an index names for it. `home` is the
// tensor's name and that file's name.
absl::Status Misplaced(const Location& folder,
                       const std::pair<const std::string, std::string>& home);

}  // namespace shardkeep

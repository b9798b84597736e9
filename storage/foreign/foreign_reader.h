// A checkpoint that another tool wrote. A format's reader adds files and leaves to one.
//
// The engine reads row-major runs of files. Whatever is not stored that way, such as a plain value
// or a transposed or compressed tensor, is a run of one more file, which is worked out as it is
// read.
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
  // Where a piece's elements are, in its file. It is called once, when they are first wanted.
  using Finder =
      std::function<absl::StatusOr<StoredElements>(ReadFile& file, ForeignReader& checkpoint)>;
  // Checks what a file's checksums cover.
  using Checker = std::function<absl::Status(ReadFile& file, ForeignReader& checkpoint)>;

  // A box of a tensor, and where to find it.
  struct Shard {
    Piece piece;
    int file = 0;
    Finder find;
  };

  static Finder At(StoredElements elements) {
    return [elements = std::move(elements)](ReadFile& /*file*/, ForeignReader& /*checkpoint*/) {
      return elements;
    };
  }

  // Until Finish, it is for one thread, and only these functions may be used.

  ForeignReader(std::string format, Location folder);

  // Files are from now on those of this folder, given from the checkpoint's and ending in a slash.
  // Returns the one before.
  std::string Enter(std::string subfolder) {
    return std::exchange(subfolder_, std::move(subfolder));
  }
  // Raises the world size to include it.
  void AddRank(int rank) { building().world_size = std::max(building().world_size, rank + 1); }
  Habits& habits() { return building().habits; }

  // For a file that says what the others are, such as an index. Finish checks that it is still
  // there.
  void AddWitness(std::string path, const ReadFile& file);

  // `name` may have come from another file. DataLoss if it is missing or leads out of the folder,
  // and NotFound if it is a Git LFS pointer.
  absl::StatusOr<int> AddFile(const std::string& name);
  void AddChecker(int file, Checker checker);
  // Takes something that differs between checkpoints of the same structure.
  void AddToId(uint64_t hash);
  absl::Status AddSamplesToId(int file);

  // Each copy is the shards that tile the tensor, or one that is all of it. Tensors with one
  // `identity`, unless that is empty, are tied.
  absl::Status AddTensor(Path path, DType dtype, Dims shape, std::vector<std::vector<Shard>> copies,
                         const std::string& identity = "");
  // Serialized Value messages, by the rank that has each.
  void AddValue(Path path, std::vector<std::pair<int, std::string>> copies);
  // Of two notes with one dotted name and topic, the first is kept.
  void AddNotes(std::vector<Note> notes);
  // Lets the lowest rank's copy stand for all, in the entries from this one on.
  void MarkInterchangeable(size_t first);

  // Aborted if one of the files has been replaced since it was added.
  static absl::StatusOr<std::unique_ptr<CheckpointReader>> Finish(
      std::unique_ptr<ForeignReader> checkpoint);
  // Makes one, has `add` add to it, and finishes it.
  static absl::StatusOr<std::unique_ptr<CheckpointReader>> Make(
      std::string format, Location folder, absl::FunctionRef<absl::Status(ForeignReader&)> add);

  // What a compressed run of a file holds. `shared` says that other tensors lie in it too.
  absl::StatusOr<std::shared_ptr<ReadFile>> Unpacked(int file, const Packed& run,
                                                     bool shared = false);
  // What Gather reads these elements of a file from.
  absl::StatusOr<std::shared_ptr<ReadFile>> SourceOf(int file, const StoredElements& stored);

  absl::StatusOr<Extent> Locate(int entry, int part, const Piece& piece) override;
  absl::StatusOr<std::vector<Record>> Audit(int file) override;
  absl::StatusOr<int64_t> BlockSize(int file) override;
  absl::StatusOr<std::optional<Range>> FindDamage(int file, int64_t offset,
                                                  std::span<const std::byte> data) override;

 private:
  class DerivedFile;

  // A shard, or a copy of a value.
  struct Slot {
    int entry = 0;
    Shard shard;
    std::string value;
    // In the derived file, where every slot has room.
    Range bytes;
    std::optional<StoredElements> found;
  };

  absl::StatusOr<std::shared_ptr<ReadFile>> OpenDerived() override;

  absl::Status CheckOneVersion() const;
  Catalog& building() { return mutable_summary().catalog; }
  void AddSlot(Shard shard, std::string value, int64_t size);
  absl::StatusOr<StoredElements> Find(Slot& slot);
  // These bytes of the slot, which are whole elements.
  absl::Status Derive(Slot& slot, int64_t offset, std::span<std::byte> out);
  absl::Status BlameKey(const Slot& slot, const absl::Status& status) const;

  // By entry, and then by rank and offset.
  std::vector<Slot> slots_;
  std::vector<std::vector<Checker>> checkers_;
  absl::flat_hash_map<std::string, int> entry_with_identity_;
  absl::flat_hash_map<int, std::shared_ptr<const Copies>> whole_on_rank_;
  absl::flat_hash_set<std::pair<std::string, std::string>> noted_;
  std::string subfolder_;
  std::string id_;
  // The path and the identity of each file that has been opened, in order.
  std::vector<std::pair<std::string, std::string>> witnesses_;
  // Cumulative, and more than any file system holds once the sum would overflow.
  int64_t derived_size_ = 0;

  // For Slot::found.
  std::mutex found_mutex_;
  UnpackedRuns unpacked_;
};

// Whether a name from an index can only be that of a file beside it.
bool StaysInFolder(const std::string& name);

// For a tensor that is not in the file that an index gives as its home.
absl::Status Misplaced(const Location& folder,
                       const std::pair<const std::string, std::string>& home);

}  // namespace shardkeep

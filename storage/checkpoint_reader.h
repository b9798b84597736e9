// An open checkpoint of any format: a catalog, and the byte ranges of files where its pieces lie.
// OpenCheckpoint returns one, made by OpenNative or ForeignReader. Loads, exports, dcp/tools/ and
// the `shardkeep` command read through it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/storage/crc_ledger.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/record.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// A byte range of one of a checkpoint's files. `file` is a position in Summary::files.
struct Extent {
  int file = 0;
  int64_t offset = 0;
  int64_t size = 0;
};

// Thread-safe. Damage, which includes a missing file, is reported as DataLoss, and the error names
// the file. Every `int file` parameter is a position in Summary::files.
class CheckpointReader {
 public:
  struct File {
    std::string name;
    int64_t size = 0;
    // The offset before which all of the file's pieces lie.
    int64_t data_size = 0;
    // The rank that the catalog gives as the writer of the file's pieces.
    int rank = 0;
    // Whether the file is derived: it is in no store, and its bytes are computed from the other
    // files as they are read (decompressed, for example). Only the last file can be derived.
    bool derived = false;
    // ReadFile::version of the file when it was first opened, for formats in which a later save
    // would reuse the name. If empty, the version is not checked.
    std::string version;
  };

  // What is known of the checkpoint once it is open.
  struct Summary {
    // The format: "native", "safetensors", "hf", "torch" or "dcp".
    std::string format;
    // The folder to which the files' names are relative.
    Location folder;
    // An id that changes when the checkpoint is replaced: the save id or, for a foreign checkpoint,
    // a hash of headers and samples.
    uint64_t id = 0;
    // For a foreign checkpoint, a hash of ReadFile::identity of its files, which is equal on ranks
    // that have opened the very same files. 0 for a native checkpoint.
    uint64_t stamp = 0;
    // Whether the files have block checksums, which FindDamage checks on each read.
    bool has_checksums = false;
    // Whether the files have CRCs that each cover a whole torch.save storage: see crc_ledger.h.
    bool has_crcs = false;
    Catalog catalog;
    std::vector<File> files;
    // The checkpoint's place in its run, if a Checkpointer saved it.
    std::optional<RunRecord> run;
    // The name of the file or folder that was opened. For a run folder, the name of its newest
    // checkpoint.
    std::string name;
    // The path of the checkpoint, if it was found by opening its run folder. Otherwise empty.
    std::string member;

    // Returns `files` without the derived file.
    std::span<const File> stored_files() const {
      return std::span(files).first(files.size() -
                                    (!files.empty() && files.back().derived ? 1 : 0));
    }
  };

  virtual ~CheckpointReader() = default;

  const Summary& summary() const { return summary_; }
  // Only for the code that is opening the checkpoint, before other threads can use the reader.
  Summary& mutable_summary() { return summary_; }
  const Catalog& catalog() const { return summary_.catalog; }

  // Returns where a piece that the catalog lists lies. `part` is 0 except in a per-rank entry,
  // where it is Record::part. For a piece of a tensor entry, checks that the size fits the box.
  virtual absl::StatusOr<Extent> Locate(int entry, int part, const Piece& piece) = 0;

  // Returns every record of a file, after checking that they are the ones that the catalog calls
  // for.
  virtual absl::StatusOr<std::vector<Record>> Audit(int file) = 0;

  // Returns the size of the blocks in which a file is read. Each checksum covers one block.
  virtual absl::StatusOr<int64_t> BlockSize(int file) = 0;

  // Returns the byte range of the first block of `data` whose checksum is wrong, or nullopt if
  // there is none. `data` was read from `offset`, and is whole blocks, of which the last in the
  // file may be short.
  virtual absl::StatusOr<std::optional<Range>> FindDamage(int file, int64_t offset,
                                                          std::span<const std::byte> data) = 0;

  // Returns the open file, after checking its size and version against the summary. The reader
  // keeps only a limited number of files open, and opens the others again when they are wanted.
  absl::StatusOr<std::shared_ptr<ReadFile>> Handle(int file);

  // Returns Aborted if a file that is open has been written again in place.
  absl::Status CheckUnchanged();
  CrcLedger& crcs() { return crcs_; }

  std::string PathOf(int file) const {
    return (summary_.folder / summary_.files[file].name).path();
  }

  // Returns `status` with the file's path added if it is DataLoss, and otherwise unchanged.
  absl::Status Blame(int file, const absl::Status& status) const;
  // Like Blame, but also adds the path to Unimplemented and InvalidArgument, which say that the
  // file is of a kind that cannot be read. Other errors are the store's, and name the path already.
  absl::Status BlameAny(int file, const absl::Status& status) const;

 protected:
  explicit CheckpointReader(Summary summary) : summary_(std::move(summary)) {}

  // Opens the derived file. Only a format that has one overrides this.
  virtual absl::StatusOr<std::shared_ptr<ReadFile>> OpenDerived() {
    return absl::InternalError("this format has no derived file");
  }

  // Opens a file that the checkpoint must have, so that a missing one is DataLoss and not NotFound.
  static absl::StatusOr<std::unique_ptr<ReadFile>> OpenListed(const Location& file);
  // Caches `handle` as the open handle of `file`, unless one is cached already. Returns the cached
  // handle.
  std::shared_ptr<ReadFile> Keep(int file, std::shared_ptr<ReadFile> handle);

 private:
  Summary summary_;
  CrcLedger crcs_;
  std::mutex handles_mutex_;
  absl::flat_hash_map<int, std::shared_ptr<ReadFile>> handles_;
  // The keys of handles_, oldest first.
  std::deque<int> opened_;
};

// Returns the Aborted error for a file or a checkpoint that was replaced while it was being read.
absl::Status Replaced(const std::string& path);

// Returns NotFound if `file` is the pointer that Git LFS leaves in place of a file that was not
// fetched.
absl::Status RefuseLfsPointer(ReadFile& file, const std::string& path);

}  // namespace shardkeep

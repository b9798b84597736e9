// Opens an archive: what one call of torch.save wrote, as a zip or in the legacy form. An archive
// has a pickle, and the storages (arrays of bytes) that its tensors are views of. file_reader.cc
// opens whole files as archives, and dcp_reader.cc each chunk or object in DCP's data files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/storage/foreign/stored_elements.h"
#include "shardkeep/storage/foreign/torch/pickle_parser.h"
#include "shardkeep/storage/foreign/torch/zip.h"

namespace shardkeep {

// The member that makes a zip a TorchScript archive.
inline constexpr char kScriptConstants[] = "constants.pkl";

// Returns whether a file that begins with `start` is a zip or a legacy archive. A few dozen bytes
// are enough.
bool LooksLikeTorchArchive(std::string_view start);

// Returns the name of torch's storage class for a dtype, such as "FloatStorage". Returns an empty
// string for the dtypes that torch keeps in an UntypedStorage.
std::string_view StorageClassOf(DType dtype);

// A dense tensor as a pickle describes it: a view of a storage that is known by its key.
struct TorchTensor {
  // Returns the tensor that `node` would rebuild, or nullopt if the node is no dense tensor. A
  // Parameter or a subclass gives the tensor that it wraps.
  static absl::StatusOr<std::optional<TorchTensor>> Of(const pickle::Node& node);

  // Returns the view of one box of this tensor.
  TorchTensor Part(const Box& box) const;
  // Returns a string that is equal for the same view of the same storage, within one archive.
  std::string Identity() const;

  // The storage's key in the archive.
  std::string storage;
  // The view, which has been checked to fit in `storage_size`. Its `storage` and `big_endian` are
  // not set: TorchArchive::Locate returns a copy that has them.
  StoredElements elements;
  // The storage's size in bytes, as the pickle gives it.
  int64_t storage_size = 0;
  // Whether the tensor is a constant of a TorchScript archive. Constants' storages have keys of
  // their own.
  bool is_constant = false;
};

// Knows where the storages of one archive lie in a file. A damaged archive gives DataLoss.
class TorchArchive {
 public:
  struct Opened {
    std::shared_ptr<const TorchArchive> archive;
    pickle::Graph graph;
  };
  // Opens the archive that occupies `bytes` of the file, and parses its pickle.
  static absl::StatusOr<Opened> Open(ReadFile& file, Range bytes);

  // Returns where a tensor's elements are in `file`, which must be the file that the archive was
  // opened from.
  absl::StatusOr<StoredElements> Locate(ReadFile& file, const TorchTensor& tensor) const;

  // Returns the archive's zip directory, or null for the legacy form, which has no CRCs.
  const Zip* zip() const { return zip_ ? &*zip_ : nullptr; }
  // Returns the CRC of a tensor's storage, or 0 if the archive records none.
  uint32_t CrcOf(const TorchTensor& tensor) const;

  // Returns whether torch.jit.save or LibTorch's torch::save wrote the archive.
  bool is_script() const { return zip_ && zip_->Find(top_folder_ + kScriptConstants) != nullptr; }
  // Returns the contents of a member of the zip, whose `name` is relative to the pickle's folder.
  // Returns DataLoss if the member is missing, or has more than `most` bytes.
  absl::StatusOr<std::string> ReadMember(ReadFile& file, const std::string& name,
                                         int64_t most) const;

 private:
  absl::StatusOr<pickle::Graph> OpenZip(ReadFile& file, Range bytes);
  absl::StatusOr<pickle::Graph> OpenLegacy(ReadFile& file, Range bytes);
  const Zip::Member* MemberOf(const TorchTensor& tensor) const;

  std::optional<Zip> zip_;
  // The folder in the zip that holds data.pkl, with its trailing slash.
  std::string top_folder_;
  bool big_endian_ = false;
  // In the legacy form, each storage's range of the file, by the storage's key.
  absl::flat_hash_map<std::string, Range> legacy_storages_;
};

}  // namespace shardkeep

// What one call of torch.save wrote, as a zip or in the legacy form: a pickle, and the storages
// that its tensors are views of.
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

// Judges by the first few dozen bytes of a file.
bool LooksLikeTorchArchive(std::string_view start);

// As "FloatStorage". Empty for the dtypes that torch keeps in an UntypedStorage.
std::string_view StorageClassOf(DType dtype);

// A dense tensor of a pickle.
struct TorchTensor {
  // Nothing for any other node. A Parameter or a subclass gives the tensor that it is made of.
  static absl::StatusOr<std::optional<TorchTensor>> Of(const pickle::Node& node);

  // The view of a box of it.
  TorchTensor Part(const Box& box) const;
  // Equal for the same view of the same storage.
  std::string Identity() const;

  std::string storage;
  // All but `storage` and `big_endian`. They have been checked against `storage_size`.
  StoredElements elements;
  int64_t storage_size = 0;
};

// Anything wrong with it is DataLoss.
class TorchArchive {
 public:
  struct Opened {
    std::shared_ptr<const TorchArchive> archive;
    pickle::Graph graph;
  };
  static absl::StatusOr<Opened> Open(ReadFile& file, Range bytes);

  // `file` is the one that it was opened from.
  absl::StatusOr<StoredElements> Locate(ReadFile& file, const TorchTensor& tensor) const;

  // Null in the legacy form, which has no CRCs.
  const Zip* zip() const { return zip_ ? &*zip_ : nullptr; }
  // The CRC of a tensor's storage, or 0 if there is none.
  uint32_t CrcOf(const TorchTensor& tensor) const;

 private:
  absl::StatusOr<pickle::Graph> OpenZip(ReadFile& file, Range bytes);
  absl::StatusOr<pickle::Graph> OpenLegacy(ReadFile& file, Range bytes);
  const Zip::Member* MemberOf(const TorchTensor& tensor) const;

  std::optional<Zip> zip_;
  // With its slash.
  std::string top_folder_;
  bool big_endian_ = false;
  absl::flat_hash_map<std::string, Range> legacy_storages_;
};

}  // namespace shardkeep

#include "shardkeep/storage/formats/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/checksum.h"
#include "shardkeep/storage/formats/json.h"

namespace shardkeep {
namespace {

using nlohmann::json;

constexpr int64_t kLengthSize = 8;

constexpr std::pair<std::string_view, DType> kTypes[] = {
    {"BOOL", DType::kBool},
    {"U8", DType::kUInt8},
    {"U16", DType::kUInt16},
    {"U32", DType::kUInt32},
    {"U64", DType::kUInt64},
    {"I8", DType::kInt8},
    {"I16", DType::kInt16},
    {"I32", DType::kInt32},
    {"I64", DType::kInt64},
    {"F16", DType::kFloat16},
    {"BF16", DType::kBFloat16},
    {"F32", DType::kFloat32},
    {"F64", DType::kFloat64},
    {"C64", DType::kComplex64},
    {"F8_E4M3", DType::kFloat8E4M3Fn},
    {"F8_E4M3FNUZ", DType::kFloat8E4M3FnUz},
    {"F8_E5M2", DType::kFloat8E5M2},
    {"F8_E5M2FNUZ", DType::kFloat8E5M2FnUz},
    {"F8_E8M0", DType::kFloat8E8M0FnU},
    {"F4", DType::kFloat4E2M1FnX2},
};

struct Stored {
  std::string name;
  DType dtype = DType::kUInt8;
  Dims shape;
  Extent extent;
};

absl::StatusOr<Dims> Counts(const json& tensor, const char* field) {
  const auto list = tensor.find(field);
  const auto is_count = [](const json& item) {
    return item.is_number_unsigned() &&
           std::cmp_less_equal(item.get<uint64_t>(), std::numeric_limits<int64_t>::max());
  };
  if (list == tensor.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    return absl::DataLossError(absl::StrCat("its ", field, " is not a list of counts"));
  }
  Dims counts;
  for (const json& item : *list) counts.push_back(item.get<int64_t>());
  return counts;
}

// The offset in the result counts from the start of the data.
absl::StatusOr<Stored> ParseTensor(const std::string& name, const json& tensor) {
  const auto dtype = tensor.find("dtype");
  if (dtype == tensor.end() || !dtype->is_string()) return absl::DataLossError("it has no dtype");
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* type =
      std::ranges::find(kTypes, type_name, &std::pair<std::string_view, DType>::first);
  if (type == std::end(kTypes)) {
    return absl::UnimplementedError(absl::StrCat("torch has no dtype for ", Quoted(type_name)));
  }
  Stored stored{.name = name, .dtype = type->second};
  SK_ASSIGN_OR_RETURN(stored.shape, Counts(tensor, "shape"));
  SK_RETURN_IF_ERROR(AsDamage(CheckShape(stored.shape)));
  if (stored.dtype == DType::kFloat4E2M1FnX2) {
    // The file counts 4-bit values, and torch counts pairs of them.
    if (stored.shape.empty() || stored.shape.back() % 2 != 0) {
      return absl::UnimplementedError("torch needs an even last dimension for F4");
    }
    stored.shape.back() /= 2;
  }
  SK_ASSIGN_OR_RETURN(const Dims ends, Counts(tensor, "data_offsets"));
  const int64_t size = Volume(stored.shape) * SizeOf(stored.dtype);
  if (ends.size() != 2 || ends[1] - ends[0] != size) {
    return absl::DataLossError(absl::StrCat("its data_offsets ", ToString(ends),
                                            " do not span the ", size, " bytes of its shape"));
  }
  stored.extent = {.offset = ends[0], .size = size};
  return stored;
}

// Appends the header to `identity`.
absl::StatusOr<std::vector<Stored>> ReadHeader(ReadFile& file, std::string& identity) {
  if (file.size() < kLengthSize) return absl::DataLossError("it is too short to have a header");
  SK_ASSIGN_OR_RETURN(const std::string start, ReadString(file, 0, kLengthSize));
  const uint64_t length = Fixed64(start);
  if (std::cmp_greater(length, std::min(kLargestJson, file.size() - kLengthSize))) {
    return absl::DataLossError(absl::StrCat("it has ", file.size(),
                                            " bytes, and claims a safetensors header of ", length));
  }
  SK_ASSIGN_OR_RETURN(const std::string text,
                      ReadString(file, kLengthSize, static_cast<int64_t>(length)));
  AppendFixed64(Checksum(text), identity);
  SK_ASSIGN_OR_RETURN(const json header, ParseJsonObject(text, "its header"));

  std::vector<Stored> tensors;
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    auto stored = ParseTensor(name, tensor);
    if (!stored.ok()) return Within("tensor " + Quoted(name), stored.status());
    tensors.push_back(*std::move(stored));
  }
  std::ranges::sort(tensors, {}, [](const Stored& tensor) {
    return std::pair(tensor.extent.offset, tensor.extent.size);
  });
  const int64_t data_start = kLengthSize + std::ssize(text);
  int64_t end = 0;
  for (Stored& tensor : tensors) {
    if (tensor.extent.offset != end) {
      return absl::DataLossError(absl::StrCat("there is ",
                                              tensor.extent.offset < end ? "an overlap" : "a gap",
                                              " before tensor ", Quoted(tensor.name)));
    }
    if (tensor.extent.size > file.size() - data_start - end) {
      return absl::DataLossError(absl::StrCat("it ends within tensor ", Quoted(tensor.name)));
    }
    end += tensor.extent.size;
    tensor.extent.offset += data_start;
  }
  if (data_start + end != file.size()) return absl::DataLossError("it has bytes after the data");
  return tensors;
}

// Two fine-tunes of a model have the same header, so some of the data goes into the identity too.
absl::Status AddSamples(ReadFile& file, std::string& identity) {
  constexpr int64_t kSamples = 16;
  const int64_t size = std::min(file.size(), kIoAlignment);
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t offset = (file.size() - size) / kSamples * i;
    SK_ASSIGN_OR_RETURN(const std::string sample,
                        ReadString(file, file.size() - size - offset, size));
    AppendFixed64(Checksum(sample), identity);
  }
  return absl::OkStatus();
}

class SafetensorsCheckpoint final : public Checkpoint {
 public:
  // Data is read through the handles that the headers were, in case a file is replaced meanwhile.
  SafetensorsCheckpoint(Summary summary, std::vector<Extent> extents,
                        const std::vector<std::shared_ptr<ReadFile>>& handles)
      : Checkpoint(std::move(summary)), extents_(std::move(extents)) {
    for (int f = 0; f < std::ssize(handles); ++f) Keep(f, handles[f]);
  }

  absl::StatusOr<Extent> Locate(int entry, int /*part*/, const Piece& /*piece*/) override {
    return extents_[entry];
  }

  absl::StatusOr<std::vector<Record>> Audit(int file) override {
    std::vector<Record> records;
    for (int e = 0; e < std::ssize(extents_); ++e) {
      if (extents_[e].file != file) continue;
      records.push_back(
          {e, 0, Box::Whole(catalog().entries[e].shape), extents_[e].size, extents_[e].offset});
    }
    return records;
  }

  absl::StatusOr<int64_t> BlockSize(int /*file*/) override { return kIoAlignment; }

  absl::StatusOr<std::optional<Range>> FindDamage(int /*file*/, int64_t /*offset*/,
                                                  std::span<const std::byte> /*data*/) override {
    return std::nullopt;
  }

 private:
  std::vector<Extent> extents_;
};

}  // namespace

bool LooksLikeSafetensors(std::string_view start) {
  if (std::ssize(start) <= kLengthSize || Fixed64(start) > kLargestJson) return false;
  const size_t brace = start.find_first_not_of(" \t\r\n", kLengthSize);
  return brace != std::string_view::npos && start[brace] == '{';
}

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenSafetensors(
    std::string format, const Location& folder, const std::vector<std::string>& names,
    const std::map<std::string, std::string>& homes) {
  Checkpoint::Summary summary{.format = std::move(format), .folder = folder};
  std::string identity;
  std::vector<Stored> tensors;
  absl::flat_hash_map<std::string, int> found_in;
  std::vector<std::shared_ptr<const Copies>> copies;
  std::vector<std::shared_ptr<ReadFile>> handles;
  for (int f = 0; f < std::ssize(names); ++f) {
    const std::string path = (folder / names[f]).path();
    auto file = folder.store().Open(path);
    if (absl::IsNotFound(file.status())) return absl::DataLossError(Quoted(path) + " is missing");
    if (!file.ok()) return file.status();
    auto header = ReadHeader(**file, identity);
    if (!header.ok()) {
      return Within(Quoted(path) + (absl::IsDataLoss(header.status()) ? " is damaged" : ""),
                    header.status());
    }
    SK_RETURN_IF_ERROR(AddSamples(**file, identity));
    for (Stored& tensor : *header) {
      const auto home = homes.find(tensor.name);
      if (home != homes.end() && home->second != names[f]) continue;
      if (const auto [first, added] = found_in.try_emplace(tensor.name, f); !added) {
        return absl::DataLossError(absl::StrCat("tensor ", Quoted(tensor.name), " is in both ",
                                                Quoted(names[first->second]), " and ",
                                                Quoted(path)));
      }
      tensor.extent.file = f;
      tensors.push_back(std::move(tensor));
    }
    summary.files.push_back({names[f], (*file)->size(), (*file)->size(), f});
    copies.push_back(std::make_shared<Copies>(Copies{{Layout(f)}, {}}));
    if (handles.size() < kMostOpenFiles) handles.push_back(*std::move(file));
  }
  for (const auto& [tensor, home] : homes) {
    if (found_in.contains(tensor)) continue;
    return absl::DataLossError(absl::StrCat(Quoted((folder / home).path()), " lacks tensor ",
                                            Quoted(tensor), ", which the index places there"));
  }

  // Version order puts layer 2 before layer 10.
  std::ranges::stable_sort(tensors, [](const Stored& a, const Stored& b) {
    return ::strverscmp(a.name.c_str(), b.name.c_str()) < 0;
  });
  std::vector<Extent> extents;
  for (Stored& tensor : tensors) {
    summary.catalog.entries.push_back({.path = {Key(std::move(tensor.name))},
                                       .dtype = tensor.dtype,
                                       .shape = std::move(tensor.shape),
                                       .copies = copies[tensor.extent.file]});
    extents.push_back(tensor.extent);
  }
  summary.id = Checksum(identity);
  return std::make_unique<SafetensorsCheckpoint>(std::move(summary), std::move(extents), handles);
}

}  // namespace shardkeep

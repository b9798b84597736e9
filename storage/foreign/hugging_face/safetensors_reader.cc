#include "shardkeep/storage/foreign/hugging_face/safetensors_reader.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/foreign/json.h"
#include "shardkeep/storage/foreign/module_notes.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

using nlohmann::json;

constexpr int64_t kLengthSize = 8;
// The key in `__metadata__` under which DCP records where each chunk lies in its whole tensor.
constexpr char kPlacesKey[] = "DCP_SHARDING_INFO";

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

struct StoredTensor {
  std::string name;
  DType dtype = DType::kUInt8;
  Dims shape;
  Extent extent;
  // In the files that DCP writes for each rank: where in the whole tensor this chunk lies.
  std::optional<Dims> place;
  // A string that is equal for tied tensors. Empty for a tensor that is not tied.
  std::string identity;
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

// Parses one tensor of a header. The result's offset counts from the start of the file's data,
// after the header.
absl::StatusOr<StoredTensor> ParseTensor(const std::string& name, const json& tensor) {
  const auto dtype = tensor.find("dtype");
  if (dtype == tensor.end() || !dtype->is_string()) return absl::DataLossError("it has no dtype");
  const auto& type_name = dtype->get_ref<const std::string&>();
  const auto* type =
      std::ranges::find(kTypes, type_name, &std::pair<std::string_view, DType>::first);
  if (type == std::end(kTypes)) {
    return absl::UnimplementedError(absl::StrCat("torch has no dtype for ", Quoted(type_name)));
  }
  StoredTensor stored{.name = name, .dtype = type->second};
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

// Null unless `__metadata__` has text under the key.
const std::string* FindMetadata(const json& header, const char* key) {
  const json::json_pointer where = json::json_pointer("/__metadata__") / key;
  return header.contains(where) ? header[where].get_ptr<const std::string*>() : nullptr;
}

absl::Status ReadPlaces(const json& header, std::vector<StoredTensor>& tensors) {
  const std::string* text = FindMetadata(header, kPlacesKey);
  if (text == nullptr) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const json places, ParseJsonObject(*text, "its sharding"));
  for (StoredTensor& tensor : tensors) {
    if (!places.contains(tensor.name)) continue;
    SK_ASSIGN_OR_RETURN(const Dims place, Counts(places[tensor.name], "saved_offsets"));
    if (place.size() != tensor.shape.size() || !CheckShape(place).ok()) {
      return absl::DataLossError("the offsets of " + Quoted(tensor.name) + " are invalid");
    }
    tensor.place = place;
  }
  return absl::OkStatus();
}

// Appends a tensor for each tied name under kTiesKey. Another tool may have changed the tensors and
// kept the metadata, so a tie that does not fit the tensors is ignored.
absl::Status ReadTies(const json& header, std::vector<StoredTensor>& tensors) {
  const std::string* text = FindMetadata(header, kTiesKey);
  if (text == nullptr) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const json ties, ParseJsonObject(*text, "its list of ties"));
  std::map<std::string, size_t> positions;
  for (size_t i = 0; i < tensors.size(); ++i) positions[tensors[i].name] = i;
  for (const auto& [alias, name] : ties.items()) {
    const auto kept = name.is_string() ? positions.find(name.get<std::string>()) : positions.end();
    if (kept == positions.end() || positions.contains(alias)) continue;
    tensors[kept->second].identity = "=" + kept->first;
    tensors.emplace_back(StoredTensor(tensors[kept->second])).name = alias;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<StoredTensor>> ReadHeader(ReadFile& file, ForeignReader& checkpoint,
                                                     const Path& base) {
  if (file.size() < kLengthSize) return absl::DataLossError("it is too short to have a header");
  SK_ASSIGN_OR_RETURN(const std::string start, ReadString(file, 0, kLengthSize));
  const uint64_t length = Fixed64(start);
  if (std::cmp_greater(length, std::min(kLargestJson, file.size() - kLengthSize))) {
    return absl::DataLossError(absl::StrCat("it has ", file.size(),
                                            " bytes, and claims a safetensors header of ", length));
  }
  SK_ASSIGN_OR_RETURN(const std::string text,
                      ReadString(file, kLengthSize, static_cast<int64_t>(length)));
  checkpoint.AddToId(Checksum(text));
  SK_ASSIGN_OR_RETURN(const json header, ParseJsonObject(text, "its header"));

  std::vector<StoredTensor> tensors;
  for (const auto& [name, tensor] : header.items()) {
    if (name == "__metadata__") continue;
    auto stored = ParseTensor(name, tensor);
    if (!stored.ok()) return Within("tensor " + Quoted(name), stored.status());
    tensors.push_back(*std::move(stored));
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.extent.offset, tensor.extent.size);
  });
  const int64_t data_start = kLengthSize + std::ssize(text);
  int64_t end = 0;
  for (StoredTensor& tensor : tensors) {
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
  SK_RETURN_IF_ERROR(ReadPlaces(header, tensors));
  SK_RETURN_IF_ERROR(ReadTies(header, tensors));
  if (const std::string* versions = FindMetadata(header, kVersionsKey)) {
    checkpoint.AddNotes(ModuleNotesIn(*versions, base));
  }
  if (FindMetadata(header, kPlacesKey) != nullptr) checkpoint.quirks().lacks_versions = false;
  return tensors;
}

// Adds one tensor under `path`. `chunks` is the whole tensor, or its chunks from DCP's ranks.
absl::Status AddTensor(ForeignReader& checkpoint, std::span<const StoredTensor> chunks, Path path) {
  const StoredTensor& first = chunks[0];
  Dims shape = first.shape;
  std::vector<std::vector<ForeignReader::Shard>> copies(1);
  for (const StoredTensor& chunk : chunks) {
    if (&chunk != &first && (!chunk.place || !first.place || chunk.shape.size() != shape.size())) {
      return absl::DataLossError(
          absl::StrCat("tensor ", Quoted(first.name), " is in both ",
                       Quoted(checkpoint.summary().files[first.extent.file].name), " and ",
                       Quoted(checkpoint.PathOf(chunk.extent.file))));
    }
    const Box box{chunk.place.value_or(Dims(shape.size(), 0)), chunk.shape};
    for (size_t d = 0; d < shape.size(); ++d) shape[d] = std::max(shape[d], box.Along(d).stop);
    const auto& [file, offset, size] = chunk.extent;
    copies[0].push_back({{file, box},
                         file,
                         ForeignReader::At({{{offset, offset + size}},
                                            0,
                                            chunk.dtype,
                                            chunk.shape,
                                            RowMajorStrides(chunk.shape)})});
  }
  const std::string identity = first.identity.empty() ? "" : Dotted(path) + first.identity;
  path.emplace_back(first.name);
  return checkpoint.AddTensor(std::move(path), first.dtype, std::move(shape), std::move(copies),
                              identity);
}

}  // namespace

std::string_view SafetensorsNameOf(DType dtype) {
  const auto* type = std::ranges::find(kTypes, dtype, &std::pair<std::string_view, DType>::second);
  return type == std::end(kTypes) ? "" : type->first;
}

bool LooksLikeSafetensors(std::string_view start) {
  if (std::ssize(start) <= kLengthSize || Fixed64(start) > kLargestJson) return false;
  const size_t brace = start.find_first_not_of(" \t\r\n", kLengthSize);
  return brace != std::string_view::npos && start[brace] == '{';
}

absl::Status AddSafetensors(ForeignReader& checkpoint, const std::vector<std::string>& names,
                            const std::map<std::string, std::string>& homes, const Path& base) {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> unfound = homes;
  for (const std::string& name : names) {
    SK_ASSIGN_OR_RETURN(const int file, checkpoint.AddFile(name));
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint.Handle(file));
    auto header = ReadHeader(*handle, checkpoint, base);
    if (!header.ok()) return checkpoint.BlameAny(file, header.status());
    SK_RETURN_IF_ERROR(checkpoint.AddSamplesToId(file));
    for (StoredTensor& tensor : *header) {
      const auto home = homes.find(tensor.name);
      if (home != homes.end() && home->second != name) continue;
      unfound.erase(tensor.name);
      tensor.extent.file = file;
      tensors.push_back(std::move(tensor));
    }
  }
  if (!unfound.empty()) return Misplaced(checkpoint.summary().folder, *unfound.begin());

  // strverscmp puts layer 2 before layer 10. It stops at a NUL, which a name may contain, so names
  // that it finds equal are compared in full.
  std::ranges::stable_sort(tensors, [](const StoredTensor& a, const StoredTensor& b) {
    const int order = ::strverscmp(a.name.c_str(), b.name.c_str());
    return order != 0 ? order < 0 : a.name < b.name;
  });
  for (auto first = tensors.begin(); first != tensors.end();) {
    const auto last = std::find_if(
        first, tensors.end(), [&](const StoredTensor& next) { return next.name != first->name; });
    SK_RETURN_IF_ERROR(AddTensor(checkpoint, {first, last}, base));
    first = last;
  }
  return absl::OkStatus();
}

}  // namespace shardkeep

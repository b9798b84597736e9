#include "shardkeep/storage/foreign/hugging_face/safetensors_writer.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/framed_file.h"
#include "shardkeep/storage/foreign/hugging_face/safetensors_reader.h"
#include "shardkeep/storage/foreign/json.h"
#include "shardkeep/storage/foreign/module_notes.h"

namespace shardkeep {
namespace {

using nlohmann::json;

constexpr int64_t kDataAlignment = 64;

}  // namespace

absl::StatusOr<std::vector<int>> FlatTensors(const Catalog& catalog, Outputs& out) {
  std::vector<int> tensors;
  std::vector<std::string> values;
  absl::flat_hash_set<std::string> names;
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    const Entry& entry = catalog.entries[e];
    if (entry.kind != EntryKind::kTensor) {
      values.push_back(Quoted(entry.path));
      continue;
    }
    const std::string name = Dotted(entry.path);
    if (!names.insert(name).second) return Clash(name);
    if (!IsUtf8(name) || name == "__metadata__") {
      return absl::InvalidArgumentError("safetensors cannot have the name " + Quoted(name));
    }
    if (SafetensorsNameOf(entry.dtype).empty() ||
        (entry.dtype == DType::kFloat4E2M1FnX2 && entry.shape.empty())) {
      return absl::UnimplementedError(
          absl::StrCat(Quoted(name), " is ", Describe(entry), ", which safetensors cannot hold"));
    }
    tensors.push_back(e);
  }
  if (tensors.empty()) {
    return absl::InvalidArgumentError(
        "there is no tensor to write" +
        (values.empty() ? "" : ", only plain values or unknown objects: " + ListSome(values)));
  }
  if (!values.empty()) {
    out.warnings.push_back("safetensors holds only tensors, so these are left out: " +
                           ListSome(values));
  }
  return tensors;
}

absl::StatusOr<std::unique_ptr<OutputFile>> SafetensorsFile(
    std::string name, const Catalog& catalog, std::vector<int> entries,
    const std::map<std::string, std::string>& ties) {
  // The widest elements come first. The format allows no gaps, so only this order keeps every
  // tensor aligned.
  std::ranges::stable_sort(entries, std::greater<>(),
                           [&](int e) { return SizeOf(catalog.entries[e].dtype); });
  // transformers 4 refuses a file without `format`.
  json metadata = {{"format", "pt"}};
  if (!ties.empty()) metadata[kTiesKey] = json(ties).dump();
  if (const std::string text = ModuleNotesAsText(catalog.notes); !text.empty()) {
    metadata[kVersionsKey] = text;
  }
  std::string header = R"({"__metadata__":)" + metadata.dump();
  int64_t end = 0;
  for (const int e : entries) {
    const Entry& entry = catalog.entries[e];
    Dims shape = entry.shape;
    if (entry.dtype == DType::kFloat4E2M1FnX2) shape.back() *= 2;
    absl::StrAppend(&header, ",", json(Dotted(entry.path)).dump(), R"(:{"dtype":")",
                    std::string(SafetensorsNameOf(entry.dtype)), R"(","shape":[)",
                    absl::StrJoin(shape, ","), R"(],"data_offsets":[)", end, ",",
                    end + entry.bytes(), "]}");
    end += entry.bytes();
  }
  header += '}';
  header.resize(RoundUp(8 + std::ssize(header), kDataAlignment) - 8, ' ');
  if (std::ssize(header) > kLargestJson) {
    return absl::InvalidArgumentError(
        absl::StrCat(Counted(std::ssize(entries), "tensor"),
                     " are too many for the header of one safetensors file"));
  }
  std::string start;
  AppendFixed64(header.size(), start);
  auto file = std::make_unique<FramedFile>(std::move(name), start + header);
  for (const int e : entries) file->AppendRecord(WholeOf(catalog, e));
  return file;
}

absl::Status LayOutSafetensors(const Contents& contents, Outputs& out) {
  if (contents.process != 0) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(std::vector<int> tensors, FlatTensors(contents.catalog, out));
  SK_ASSIGN_OR_RETURN(out.files.emplace_back(),
                      SafetensorsFile(kOnlyFile, contents.catalog, std::move(tensors), {}));
  return absl::OkStatus();
}

}  // namespace shardkeep

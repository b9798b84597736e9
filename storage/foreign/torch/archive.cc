#include "shardkeep/storage/foreign/torch/archive.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

using pickle::Graph;
using pickle::Node;

constexpr std::string_view kPickleName = "data.pkl";
// The magic number that the legacy form begins with: in binary, and as text, which is how pickle
// protocol 1 writes it.
constexpr std::string_view kLegacyMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view kLegacyMagicText = "L119547037146038801333356L";
constexpr int64_t kLargestStorage = int64_t{1} << 60;
constexpr size_t kLongestKey = 64;
constexpr int kMostWrappers = 8;

constexpr std::pair<std::string_view, DType> kStorageTypes[] = {
    {"FloatStorage", DType::kFloat32},
    {"DoubleStorage", DType::kFloat64},
    {"HalfStorage", DType::kFloat16},
    {"BFloat16Storage", DType::kBFloat16},
    {"LongStorage", DType::kInt64},
    {"IntStorage", DType::kInt32},
    {"ShortStorage", DType::kInt16},
    {"CharStorage", DType::kInt8},
    {"ByteStorage", DType::kUInt8},
    {"BoolStorage", DType::kBool},
    {"ComplexFloatStorage", DType::kComplex64},
    {"ComplexDoubleStorage", DType::kComplex128},
    // The remaining classes hold bytes or quantized integers. Their dtypes here only give the size
    // of an element, and no dense tensor takes its dtype from them.
    {"UntypedStorage", DType::kUInt8},
    {"QUInt8Storage", DType::kUInt8},
    {"QInt8Storage", DType::kInt8},
    {"QInt32Storage", DType::kInt32},
    {"QUInt4x2Storage", DType::kUInt8},
    {"QUInt2x4Storage", DType::kUInt8},
};

struct Storage {
  std::string key;
  DType dtype = DType::kUInt8;
  int64_t size = 0;
};

// Returns the dtype of a storage class. For a dtype that has no class in Python, LibTorch makes up
// a name, such as Float8_e5m2Storage.
std::optional<DType> DTypeOfStorage(std::string_view name) {
  const auto* type =
      std::ranges::find(kStorageTypes, name, &std::pair<std::string_view, DType>::first);
  if (type != std::end(kStorageTypes)) return type->second;
  if (!name.ends_with("Storage")) return std::nullopt;
  return DTypeNamed(absl::AsciiStrToLower(std::string(name.substr(0, name.rfind("Storage")))));
}

// Parses the persistent id of a storage, which is ("storage", class, key, device, count).
absl::StatusOr<Storage> StorageOf(const Node& node) {
  const std::optional<DType> dtype = DTypeOfStorage(node.Argument(1).ShortName());
  if (node.kind != Node::Kind::kPersistent || node.Argument(0).text != "storage" || !dtype ||
      node.Argument(2).kind != Node::Kind::kText || node.Argument(2).text.size() > kLongestKey) {
    return absl::DataLossError("a tensor's storage is of no known kind");
  }
  SK_ASSIGN_OR_RETURN(const int64_t count, node.Argument(4).Count("the size of a storage"));
  if (count > kLargestStorage / SizeOf(*dtype))
    return absl::DataLossError("a storage is too large");
  return Storage{std::string(node.Argument(2).text), *dtype, count * SizeOf(*dtype)};
}

absl::Status CheckFits(const StoredElements& view, int64_t offset, int64_t storage_size) {
  SK_RETURN_IF_ERROR(AsDamage(CheckShape(view.shape)));
  bool fits = view.strides.size() == view.shape.size();
  if (fits && Volume(view.shape) == 0) return absl::OkStatus();
  // `room` is how many of the storage's elements come after the furthest one reached so far.
  int64_t room = storage_size / SizeOf(view.dtype) - 1;
  fits = fits && offset <= room;
  room -= fits ? offset : 0;
  for (size_t d = 0; fits && d < view.shape.size(); ++d) {
    if (view.shape[d] == 1) continue;
    fits = view.strides[d] <= room / (view.shape[d] - 1);
    if (fits) room -= view.strides[d] * (view.shape[d] - 1);
  }
  return fits ? absl::OkStatus() : absl::DataLossError("a tensor does not lie within its storage");
}

// Returns whether flipping one bit negates every number of this dtype.
bool HasSignBit(DType dtype) { return IsOrdinaryFloat(dtype) || IsComplex(dtype); }

// Returns the tensor that torch's `function` would rebuild, or nullopt if it is no dense tensor
// that can be read. The arguments are (storage, offset, shape, strides, requires_grad, hooks), then
// the dtype in version 3, and then perhaps the flags.
absl::StatusOr<std::optional<TorchTensor>> Rebuild(std::string_view function,
                                                   const Node& arguments) {
  const bool names_dtype = function == "_rebuild_tensor_v3";
  if (!names_dtype && function != "_rebuild_tensor_v2" && function != "_rebuild_tensor") {
    return std::nullopt;
  }
  SK_ASSIGN_OR_RETURN(Storage storage, StorageOf(arguments[0]));
  const std::optional<DType> dtype =
      names_dtype ? DTypeNamed(arguments[6].ShortName()) : storage.dtype;
  // The sixth item of an id marks a view of a storage, which torch stopped writing in 0.4.
  if (!dtype || !arguments[0].Argument(5).is_none()) return std::nullopt;
  const Node& flags = arguments[names_dtype ? 7 : 6];
  const auto has = [&](const char* flag) {
    return flags.Entry(flag).kind == Node::Kind::kBool && flags.Entry(flag).number != 0;
  };
  StoredElements view{.dtype = *dtype, .conjugated = has("conj"), .negated = has("neg")};
  if (view.negated && !HasSignBit(*dtype)) return std::nullopt;
  SK_ASSIGN_OR_RETURN(const int64_t offset, arguments[1].Count("a tensor's offset"));
  SK_ASSIGN_OR_RETURN(view.shape, arguments[2].Counts("a tensor's shape"));
  SK_ASSIGN_OR_RETURN(view.strides, arguments[3].Counts("a tensor's strides"));
  SK_RETURN_IF_ERROR(CheckFits(view, offset, storage.size));
  const bool empty = Volume(view.shape) == 0;
  // CheckFits skips the strides of an empty tensor and of dimensions of extent 1. They do not
  // matter, so they are set to 0.
  for (size_t d = 0; d < view.shape.size(); ++d) {
    if (empty || view.shape[d] == 1) view.strides[d] = 0;
  }
  view.start = empty ? 0 : offset * SizeOf(*dtype);
  return TorchTensor{std::move(storage.key), std::move(view), storage.size};
}

bool IsLegacy(std::string_view start) {
  return start.substr(0, 32).find(kLegacyMagic) != std::string_view::npos ||
         start.starts_with(kLegacyMagicText);
}

// Returns the five pickles that the legacy form begins with: the magic number, a version, facts
// about the machine, the saved object, and the keys of the storages.
absl::StatusOr<std::vector<Graph>> ParseLegacyPickles(ReadFile& file, Range bytes) {
  const int64_t most = std::min(bytes.size(), pickle::kLargestPickle);
  // Only parsing tells where the pickles end, so more and more of the file is read until they fit.
  for (int64_t size = std::min<int64_t>(most, 1 << 20);; size = std::min(most, 4 * size)) {
    SK_ASSIGN_OR_RETURN(std::string start, ReadString(file, bytes.start, size));
    const auto shared = std::make_shared<std::string>(std::move(start));
    std::vector<Graph> graphs;
    absl::Status status;
    while (status.ok() && graphs.size() < 5) {
      absl::StatusOr<Graph> graph = Graph::Parse(shared, graphs.empty() ? 0 : graphs.back().stop);
      status = graph.status();
      if (graph.ok()) graphs.push_back(*std::move(graph));
    }
    if (status.ok()) return graphs;
    if (!absl::IsOutOfRange(status) || size == most) return AsDamage(status);
  }
}

}  // namespace

std::string_view StorageClassOf(DType dtype) {
  const auto* type =
      std::ranges::find(kStorageTypes, dtype, &std::pair<std::string_view, DType>::second);
  return type == std::end(kStorageTypes) ? "" : type->first;
}

bool LooksLikeTorchArchive(std::string_view start) {
  return start.starts_with("PK\3\4") || IsLegacy(start);
}

absl::StatusOr<std::optional<TorchTensor>> TorchTensor::Of(const Node& node) {
  if (node.kind != Node::Kind::kCall) return std::nullopt;
  const Node* function = node.callee;
  const Node* arguments = node.arguments;
  for (int i = 0; i < kMostWrappers && function->Name().starts_with("torch."); ++i) {
    const std::string_view name = function->ShortName();
    const Node& first = (*arguments)[0];
    if (name == "_rebuild_from_type_v2" || name == "_rebuild_from_type") {
      function = &first;
      arguments = &(*arguments)[2];
    } else if (name.starts_with("_rebuild_parameter") && first.kind == Node::Kind::kCall) {
      function = first.callee;
      arguments = first.arguments;
    } else {
      return Rebuild(name, *arguments);
    }
  }
  return std::nullopt;
}

TorchTensor TorchTensor::Part(const Box& box) const {
  TorchTensor part = *this;
  part.elements.shape = box.shape;
  part.elements.start += Displacement(Dims(box.offset.size(), 0), box.offset, elements.strides) *
                         SizeOf(elements.dtype);
  return part;
}

std::string TorchTensor::Identity() const {
  return absl::StrCat(storage.size(), is_constant ? "c" : ":", storage, " ", elements.Identity());
}

absl::StatusOr<TorchArchive::Opened> TorchArchive::Open(ReadFile& file, Range bytes) {
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(file, bytes.start, std::min<int64_t>(bytes.size(), 64)));
  if (!LooksLikeTorchArchive(start)) return absl::DataLossError("it is not from torch.save");
  auto archive = std::make_shared<TorchArchive>();
  SK_ASSIGN_OR_RETURN(Graph graph, start.starts_with("PK") ? archive->OpenZip(file, bytes)
                                                           : archive->OpenLegacy(file, bytes));
  return Opened{std::move(archive), std::move(graph)};
}

absl::StatusOr<Graph> TorchArchive::OpenZip(ReadFile& file, Range bytes) {
  SK_ASSIGN_OR_RETURN(zip_, Zip::Open(file, bytes));
  const Zip& zip = *zip_;
  const Zip::Member* main = nullptr;
  for (const Zip::Member& member : zip.members()) {
    if (member.name.substr(member.name.rfind('/') + 1) != kPickleName) continue;
    if (main != nullptr)
      return absl::InvalidArgumentError("it is a zip of several checkpoints. Unzip it");
    main = &member;
  }
  if (main == nullptr) {
    return absl::InvalidArgumentError(
        "it is a zip without data.pkl: torch.save did not finish, or a checkpoint is in it. If so, "
        "unzip it");
  }
  top_folder_ = main->name.substr(0, main->name.size() - kPickleName.size());
  if (const Zip::Member* order = zip.Find(top_folder_ + "byteorder")) {
    SK_ASSIGN_OR_RETURN(const std::string word, zip.Read(file, *order, 16));
    big_endian_ = word == "big";
    if (!big_endian_ && word != "little") return absl::DataLossError("its byte order is unknown");
  }
  SK_ASSIGN_OR_RETURN(std::string contents, zip.Read(file, *main, pickle::kLargestPickle));
  return pickle::ParseWhole(std::move(contents));
}

// In the legacy form the storages follow the pickles. Each is its element count in 8 bytes, and
// then its elements.
absl::StatusOr<Graph> TorchArchive::OpenLegacy(ReadFile& file, Range bytes) {
  SK_ASSIGN_OR_RETURN(std::vector<Graph> graphs, ParseLegacyPickles(file, bytes));
  absl::flat_hash_map<std::string, int64_t> sizes;
  for (const Node& node : *graphs[3].nodes) {
    if (node.kind != Node::Kind::kPersistent || node.Argument(0).text != "storage") continue;
    SK_ASSIGN_OR_RETURN(const Storage storage, StorageOf(node));
    sizes.try_emplace(storage.key, storage.size);
  }
  int64_t at = bytes.start + static_cast<int64_t>(graphs[4].stop);
  for (const Node* key : graphs[4].root->items) {
    const auto size = sizes.find(std::string(key->text));
    if (size == sizes.end()) return absl::DataLossError("it lists a storage that nothing uses");
    at += sizeof(int64_t);
    if (size->second > bytes.stop - at) {
      return absl::DataLossError("it ends within a tensor, as after an unfinished download");
    }
    legacy_storages_[size->first] = {at, at + size->second};
    at += size->second;
  }
  if (at != bytes.stop) return absl::DataLossError("it has bytes after its last tensor");
  return std::move(graphs[3]);
}

const Zip::Member* TorchArchive::MemberOf(const TorchTensor& tensor) const {
  const char* folder = tensor.is_constant ? "constants/" : "data/";
  return zip_ ? zip_->Find(absl::StrCat(top_folder_, folder, tensor.storage)) : nullptr;
}

absl::StatusOr<std::string> TorchArchive::ReadMember(ReadFile& file, const std::string& name,
                                                     int64_t most) const {
  const Zip::Member* member = zip_ ? zip_->Find(top_folder_ + name) : nullptr;
  if (member == nullptr) return absl::DataLossError("it lacks " + Quoted(name));
  return zip()->Read(file, *member, most);
}

uint32_t TorchArchive::CrcOf(const TorchTensor& tensor) const {
  const Zip::Member* member = MemberOf(tensor);
  return member == nullptr ? 0 : member->crc;
}

absl::StatusOr<StoredElements> TorchArchive::Locate(ReadFile& file,
                                                    const TorchTensor& tensor) const {
  StoredElements elements = tensor.elements;
  elements.big_endian = big_endian_;
  int64_t size = -1;
  if (const Zip::Member* member = MemberOf(tensor)) {
    SK_ASSIGN_OR_RETURN(elements.storage, zip()->Locate(file, *member));
    size = member->size;
  } else if (const auto run = legacy_storages_.find(tensor.storage);
             run != legacy_storages_.end()) {
    elements.storage = {run->second};
    size = run->second.size();
  }
  if (size < tensor.storage_size) {
    return absl::DataLossError("its storage " + Quoted(tensor.storage) +
                               " is missing or too short");
  }
  return elements;
}

}  // namespace shardkeep

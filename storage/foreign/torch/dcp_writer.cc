// Implements LayOutDcp of export_layout.h, which dcp/export/exporter.cc calls: lays out the data
// files and the .metadata of a DCP folder. dcp_reader.cc describes the format.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/module_notes.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/foreign/torch/pickle_writer.h"
#include "shardkeep/storage/foreign/torch/tree_writer.h"

namespace shardkeep {
namespace {

using proto::Value;

constexpr char kModule[] = "torch.distributed.checkpoint.metadata.";
// The module that has TensorProperties in torch before 2.3. Later releases find it there too.
constexpr char kOldModule[] = "torch.distributed._shard.sharded_tensor.metadata.";

std::string FileOf(int rank) { return absl::StrCat("__", rank, "_0.distcp"); }

// Returns the keys and values of a mapping of any class whose keys are strings or integers. Returns
// an empty list for any other value.
std::vector<std::pair<std::string, const Value*>> EntriesOf(const Value& value) {
  std::vector<const Value*> items;
  for (const Value& item : value.map().items()) items.push_back(&item);
  if (const Value::Sequence& parts = value.typed(); parts.items_size() > 1) {
    const std::string& type = parts.items(0).text();
    if (const Value* plain = PlainStandIn(parts);
        plain != nullptr && (type == "OmegaConf" || type == "subclass")) {
      return EntriesOf(*plain);
    }
    if (type != "OrderedDict" && type != "Counter" && type != "defaultdict") return {};
    for (const Value& pair : parts.items(parts.items_size() - 1).list().items()) {
      for (const Value& item : pair.tuple().items()) items.push_back(&item);
    }
  }
  std::vector<std::pair<std::string, const Value*>> entries;
  for (size_t i = 0; i + 1 < items.size(); i += 2) {
    const Value& key = *items[i];
    if (!key.has_text() && !key.has_integer()) return {};
    entries.emplace_back(key.has_text() ? key.text() : absl::StrCat(key.integer()), items[i + 1]);
  }
  return entries;
}

bool HoldsMap(const Value& value) {
  return value.has_map() || !EntriesOf(value).empty() ||
         std::ranges::any_of(value.list().items(), HoldsMap);
}

// Splits a plain value into leaves as dcp.load splits the state that it fills: every mapping is
// split, and every list that holds one. dcp.load looks for the keys that result.
void TakeApart(Path path, const Value& value, std::vector<TorchExportLeaf>& leaves) {
  const auto entries = EntriesOf(value);
  const bool is_list = value.has_list() && HoldsMap(value);
  if ((entries.empty() && !is_list) || path.size() == kMaxDepth) {
    return leaves.push_back({std::move(path), -1, value});
  }
  path.emplace_back(0);
  for (const auto& [key, item] : entries) {
    path.back() = key;
    TakeApart(path, *item, leaves);
  }
  for (int i = 0; i < value.list().items_size(); ++i) {
    path.back() = Key(Key::Kind::kListIndex, i);
    TakeApart(path, value.list().items(i), leaves);
  }
}

// Where the archive of a tensor's chunk or of a plain value lies: `bytes` of the file of `rank`.
struct Archived {
  Box box;
  int rank = 0;
  Range bytes;
};

class Planner {
 public:
  Planner(const Contents& contents, Outputs& out)
      : contents_(contents),
        catalog_(contents.catalog),
        out_(out),
        chunks_(catalog_.entries.size()) {}

  absl::Status Run() {
    const bool leads = contents_.process == 0;
    if (leads) SK_RETURN_IF_ERROR(ListLeaves());
    for (int rank = 0, count = WriterCount(catalog_); rank < count; ++rank) {
      const bool own = rank % contents_.processes == contents_.process;
      // Process 0 lays out the other processes' files too, since .metadata says where every chunk
      // and value is.
      if (!own && !leads) continue;
      auto file = std::make_unique<FramedFile>(FileOf(rank));
      AddChunks(rank, *file);
      if (rank == 0) AddValues(*file);
      if (own && file->size() > 0) out_.files.push_back(std::move(file));
    }
    if (leads) out_.files.push_back(std::make_unique<FramedFile>(kMetadataName, Metadata()));
    return absl::OkStatus();
  }

 private:
  absl::Status ListLeaves() {
    SK_ASSIGN_OR_RETURN(std::vector<TorchExportLeaf> whole, StockLeaves(contents_));
    for (TorchExportLeaf& leaf : whole) {
      if (leaf.entry < 0) {
        TakeApart(leaf.path, leaf.value, leaves_);
      } else {
        leaves_.push_back(std::move(leaf));
      }
    }
    absl::flat_hash_set<std::string> names;
    for (const TorchExportLeaf& leaf : leaves_) {
      const std::string name = Dotted(leaf.path);
      if (!IsUtf8(name))
        return absl::InvalidArgumentError("DCP cannot have the name " + Quoted(name));
      if (!names.insert(name).second) return Clash(name);
    }
    items_.resize(leaves_.size());
    return absl::OkStatus();
  }

  void AddChunks(int rank, FramedFile& file) {
    std::vector<Write> writes = WritesOf(catalog_, rank);
    // No rank writes an empty tensor, but DCP needs a chunk of every tensor, so rank 0 adds one.
    for (int e = 0; rank == 0 && e < std::ssize(catalog_.entries); ++e) {
      const Entry& entry = catalog_.entries[e];
      if (entry.tied_to < 0 && Volume(entry.shape) == 0)
        writes.push_back({e, Box::Whole(entry.shape)});
    }
    for (const auto& [e, box] : writes) {
      const Entry& entry = catalog_.entries[e];
      if (entry.kind != EntryKind::kTensor) continue;
      PickleWriter pickle;
      pickle.Tensor(entry.dtype, box.shape, absl::StrCat(e));
      const int64_t start = file.size();
      AppendArchive(std::move(pickle).Finish(), {{e, 0, box, box.Volume() * SizeOf(entry.dtype)}},
                    file);
      chunks_[e].push_back({box, rank, {start, file.size()}});
    }
  }

  void AddValues(FramedFile& file) {
    std::vector<std::string> changed;
    for (size_t i = 0; i < leaves_.size(); ++i) {
      if (leaves_[i].entry >= 0) continue;
      PickleWriter pickle;
      pickle.Value(leaves_[i].value);
      if (pickle.TakeChanged()) changed.push_back(Quoted(leaves_[i].path));
      const int64_t start = file.size();
      AppendArchive(std::move(pickle).Finish(), {}, file);
      items_[i].bytes = {start, file.size()};
    }
    WarnOfChanged(changed, out_);
  }

  // Returns where a tensor's chunks, or a plain value, are stored. Tied tensors share their chunks.
  std::span<const Archived> ItemsOf(size_t leaf) const {
    const int entry = leaves_[leaf].entry;
    if (entry < 0) return {&items_[leaf], 1};
    return chunks_[catalog_.StoredAs(entry)];
  }

  void Record(const std::string& type, PickleWriter::Body fields) {
    pickle_.Object(type, [&] { pickle_.Dict(fields); });
  }

  PickleWriter& Field(const char* name) {
    pickle_.Text(name);
    return pickle_;
  }

  void Describe(size_t leaf) {
    pickle_.Text(Dotted(leaves_[leaf].path));
    if (leaves_[leaf].entry < 0)
      return Record(absl::StrCat(kModule, "BytesStorageMetadata"), [] {});
    const Entry& entry = catalog_.entries[leaves_[leaf].entry];
    // The state of TensorProperties: the dtype, the layout, requires_grad, the memory format and
    // pin_memory.
    const auto properties = [&] {
      pickle_.Global("torch." + ToString(entry.dtype));
      pickle_.Call("torch.serialization._get_layout", [&] { pickle_.Text("torch.strided"); });
      pickle_.Bool(false);
      pickle_.Call(absl::StrCat(kOldModule, "MEM_FORMAT_ENCODING"), [&] { pickle_.Integer(0); });
      pickle_.Bool(false);
    };
    Record(absl::StrCat(kModule, "TensorStorageMetadata"), [&] {
      Field("properties").Object(absl::StrCat(kOldModule, "TensorProperties"), [&] {
        pickle_.Tuple(properties);
      });
      Field("size").Size(entry.shape);
      Field("chunks").List([&] {
        for (const Archived& chunk : ItemsOf(leaf)) {
          Record(absl::StrCat(kModule, "ChunkStorageMetadata"), [&] {
            Field("offsets").Size(chunk.box.offset);
            Field("sizes").Size(chunk.box.shape);
          });
        }
      });
    });
  }

  void AddSteps(size_t leaf) {
    pickle_.Text(Dotted(leaves_[leaf].path));
    pickle_.Tuple([&] {
      for (const Key& key : leaves_[leaf].path) {
        key.is_position() ? pickle_.Integer(key.number()) : pickle_.Text(key.Text());
      }
    });
  }

  void AddPlaces(size_t leaf) {
    for (const Archived& item : ItemsOf(leaf)) {
      Record(absl::StrCat(kModule, "MetadataIndex"), [&] {
        Field("fqn").Text(Dotted(leaves_[leaf].path));
        if (leaves_[leaf].entry >= 0) Field("offset").Size(item.box.offset);
      });
      Record("torch.distributed.checkpoint.filesystem._StorageInfo", [&] {
        Field("relative_path").Text(FileOf(item.rank));
        Field("offset").Integer(item.bytes.start);
        Field("length").Integer(item.bytes.size());
      });
    }
  }

  std::string Metadata() {
    const auto table = [&](const char* name, void (Planner::*add)(size_t)) {
      Field(name).Dict([&] {
        for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) (this->*add)(leaf);
      });
    };
    Record(absl::StrCat(kModule, "Metadata"), [&] {
      table("state_dict_metadata", &Planner::Describe);
      table("planner_data", &Planner::AddSteps);
      table("storage_data", &Planner::AddPlaces);
      // DCP has no place for the modules' versions, but it ignores an attribute that it does not
      // know.
      if (const std::string text = ModuleNotesAsText(catalog_.notes); !text.empty()) {
        Field(kVersionsKey).Text(text);
      }
    });
    return std::move(pickle_).Finish();
  }

  const Contents& contents_;
  const Catalog& catalog_;
  Outputs& out_;
  // The chunks of each tensor, by entry number.
  std::vector<std::vector<Archived>> chunks_;
  std::vector<TorchExportLeaf> leaves_;
  // Where each plain value is stored, by its position in `leaves_`. Unused for tensors.
  std::vector<Archived> items_;
  PickleWriter pickle_;
};

}  // namespace

absl::Status LayOutDcp(const Contents& contents, Outputs& out) {
  return Planner(contents, out).Run();
}

}  // namespace shardkeep

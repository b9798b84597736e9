// A DCP folder has a metadata file and data files. The metadata is a pickle that lists each key's
// chunks, and says where each is stored. Each stored chunk or object, an "item", is a whole archive
// of torch.save, perhaps compressed, in a byte range of a data file.
#include "shardkeep/storage/foreign/torch/dcp_reader.h"

#include <algorithm>
#include <charconv>

#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/module_notes.h"
#include "shardkeep/storage/foreign/torch/object_tree.h"
#include "shardkeep/storage/foreign/torch/rank_merge.h"

namespace shardkeep {
namespace {

using pickle::Node;

// An item's opened archive. `source` is the file that the archive lies in: the data file, or
// `unpacked` if the item is compressed.
struct OpenItem {
  std::shared_ptr<ReadFile> unpacked;
  ReadFile* source = nullptr;
  TorchArchive::Opened opened;
};

// Where one item is stored: a data file's number, and a byte range of that file.
struct Item {
  int file = 0;
  Packed run;

  absl::StatusOr<OpenItem> Open(ReadFile& handle, ForeignReader& checkpoint) const {
    OpenItem item{.source = &handle};
    Range bytes = run.bytes;
    if (run.compression != Compression::kStored) {
      SK_ASSIGN_OR_RETURN(item.unpacked, checkpoint.Unpacked(file, run));
      item.source = item.unpacked.get();
      bytes = {0, item.source->size()};
    }
    SK_ASSIGN_OR_RETURN(item.opened, TorchArchive::Open(*item.source, bytes));
    if (const Zip* zip = item.opened.archive->zip(); zip != nullptr && item.unpacked != nullptr) {
      SK_RETURN_IF_ERROR(zip->CheckCrcs(*item.source));
    }
    return item;
  }

  absl::StatusOr<StoredElements> Locate(const OpenItem& item, const TorchTensor& tensor) const {
    SK_ASSIGN_OR_RETURN(StoredElements elements, item.opened.archive->Locate(*item.source, tensor));
    if (run.compression == Compression::kStored) return elements;
    if (elements.storage.compression != Compression::kStored)
      return absl::DataLossError("it is compressed twice");
    elements.start += elements.storage.bytes.start;
    elements.storage = run;
    return elements;
  }

  // Makes an Item the ForeignReader::Finder of a chunk, whose archive holds exactly one tensor.
  absl::StatusOr<StoredElements> operator()(ReadFile& handle, ForeignReader& checkpoint) const {
    SK_ASSIGN_OR_RETURN(const OpenItem item, Open(handle, checkpoint));
    SK_ASSIGN_OR_RETURN(const auto tensor, TorchTensor::Of(*item.opened.graph.root));
    if (!tensor) return absl::UnimplementedError("it is no dense tensor");
    return Locate(item, *tensor);
  }

  absl::Status CheckCrcs(ReadFile& handle, ForeignReader& checkpoint) const {
    SK_ASSIGN_OR_RETURN(const OpenItem item, Open(handle, checkpoint));
    const Zip* zip = item.opened.archive->zip();
    return zip == nullptr || item.unpacked != nullptr ? absl::OkStatus() : zip->CheckCrcs(handle);
  }
};

// What a metadata file says of one key.
struct SavedKey {
  std::string name;
  Path path;
  const Node* description = nullptr;
};

// Returns the rank in a file name, such as 3 for __3_0.distcp, or 0 if the name has none.
int RankIn(std::string_view name) {
  name.remove_prefix(name.rfind('/') + 1);
  int rank = 0;
  if (name.starts_with("__")) std::from_chars(name.begin() + 2, name.end(), rank);
  return rank >= 0 && rank < kMaxRanks ? rank : 0;
}

// Returns whether a key is that of one of Megatron's ShardedObjects, which ends in the object's
// place in a grid and the grid's shape, as rng_state/shard_0.1_1.2 does.
bool IsShardedObject(std::string_view key) {
  constexpr std::string_view kMark = "/shard_";
  const size_t mark = key.rfind(kMark);
  return mark != std::string_view::npos &&
         key.find_first_not_of("0123456789._-", mark + kMark.size()) == std::string_view::npos;
}

class Reader {
 public:
  Reader(ForeignReader& checkpoint, Path base, bool alone, bool is_megatron)
      : checkpoint_(checkpoint), base_(std::move(base)), alone_(alone), is_megatron_(is_megatron) {}

  absl::Status AddMetadata(const std::string& name) {
    SK_ASSIGN_OR_RETURN(const int file, checkpoint_.AddFile(name));
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint_.Handle(file));
    metadata_ = file;
    rank_ = RankIn(name);
    chunks_ = 0;
    keys_.clear();
    items_.clear();
    SK_RETURN_IF_ERROR(checkpoint_.BlameAny(file, Parse(*handle)));
    const Node& places = graphs_.back().root->Attribute("storage_data");
    for (size_t i = 0; places.kind == Node::Kind::kDict && i < places.items.size(); i += 2) {
      const Node& place = *places.items[i + 1];
      SK_ASSIGN_OR_RETURN(const int data, FileNamed(place.Attribute("relative_path").text));
      SK_RETURN_IF_ERROR(AddItem(data, *places.items[i], place));
    }
    for (const SavedKey& key : keys_) {
      SK_RETURN_IF_ERROR(key.description->ShortName() == "BytesStorageMetadata"
                             ? AddObject(key)
                             : checkpoint_.BlameAny(file, AddTensor(key)));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() { return checkpoint_.Blame(metadata_, merge_.MoveTo(checkpoint_)); }

 private:
  absl::Status Parse(ReadFile& handle) {
    SK_ASSIGN_OR_RETURN(std::string bytes,
                        Unpack(handle, {{0, handle.size()}}, pickle::kLargestPickle));
    if (bytes == kDcpStandIn)
      return absl::DataLossError("the index.pb that it stands for is missing");
    checkpoint_.AddToId(Checksum(bytes));
    SK_ASSIGN_OR_RETURN(pickle::Graph graph, pickle::ParseWhole(std::move(bytes)));
    const Node& root = *graphs_.emplace_back(std::move(graph)).root;
    const Node& described = root.Attribute("state_dict_metadata");
    if (described.kind != Node::Kind::kDict) return absl::DataLossError("it is not DCP's metadata");
    checkpoint_.AddNotes(ModuleNotesIn(root.Attribute(kVersionsKey).text, base_));

    // `planner_data` has the steps of each key's path. It is the only way to tell a dot within a
    // key from nesting.
    absl::flat_hash_map<std::string_view, const Node*> steps;
    const Node& nesting = root.Attribute("planner_data");
    for (size_t i = 0; nesting.kind == Node::Kind::kDict && i < nesting.items.size(); i += 2) {
      steps[nesting.items[i]->text] = nesting.items[i + 1];
    }
    for (size_t i = 0; i < described.items.size(); i += 2) {
      const std::string_view name = described.items[i]->text;
      Path path = PathOf(name, steps[name]);
      path.insert(path.begin(), base_.begin(), base_.end());
      keys_.push_back({std::string(name), std::move(path), described.items[i + 1]});
    }
    return absl::OkStatus();
  }

  static Path PathOf(std::string_view name, const Node* steps) {
    Path path;
    size_t length = 0;
    for (size_t i = 0; steps != nullptr && i < steps->items.size() && length <= name.size(); ++i) {
      const Node& step = (*steps)[i];
      const bool is_position = step.kind == Node::Kind::kInteger && step.number >= 0 && i > 0;
      path.push_back(is_position ? Key(Key::Kind::kListIndex, step.number)
                                 : Key(std::string(step.text)));
      length += step.text.size() + 1;
    }
    return !path.empty() && Dotted(path) == name ? path : Path{std::string(name)};
  }

  absl::StatusOr<int> FileNamed(std::string_view name) {
    if (const auto known = file_named_.find(name); known != file_named_.end()) return known->second;
    SK_ASSIGN_OR_RETURN(const int file, checkpoint_.AddFile(std::string(name)));
    checkpoint_.AddRank(RankIn(name));
    // Two saves of one model may have the same metadata, so some data goes into the id too.
    if (file_named_.empty()) SK_RETURN_IF_ERROR(checkpoint_.AddSamplesToId(file));
    return file_named_[name] = file;
  }

  // Records in `items_` where one chunk or object is stored, from one entry of the metadata's
  // `storage_data`. An object's `index` has no offset, so the object is filed under the empty
  // offset, as a scalar is.
  absl::Status AddItem(int file, const Node& index, const Node& place) {
    const auto offset = index.Attribute("offset").is_none()
                            ? Dims()
                            : index.Attribute("offset").Counts("an offset");
    const auto start = place.Attribute("offset").Count("an item's offset");
    const auto length = place.Attribute("length").Count("an item's length");
    for (const absl::Status& status : {offset.status(), start.status(), length.status()}) {
      SK_RETURN_IF_ERROR(checkpoint_.Blame(metadata_, status));
    }
    const int64_t size = checkpoint_.summary().files[file].size;
    if (*start > size || *length > size - *start) {
      return checkpoint_.Blame(
          file,
          absl::DataLossError("it ends within " + Quoted(std::string(index.Attribute("fqn").text)) +
                              ", as after an unfinished copy"));
    }
    Item item{file, {{*start, *start + *length}}};
    for (const Node* transform : place.Attribute("transform_descriptors").items) {
      if (transform->text != "stream.zstd/1" || item.run.compression != Compression::kStored) {
        return checkpoint_.BlameAny(file,
                                    absl::UnimplementedError("it is transformed by " +
                                                             Quoted(std::string(transform->text))));
      }
      item.run.compression = Compression::kZstd;
    }
    items_.try_emplace(std::pair(index.Attribute("fqn").text, *offset), item);
    checkpoint_.AddChecker(file, [item](ReadFile& handle, ForeignReader& checkpoint) {
      return item.CheckCrcs(handle, checkpoint);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<Item> ItemOf(const SavedKey& key, const Dims& offset) const {
    const auto found = items_.find(std::pair(std::string_view(key.name), offset));
    if (found != items_.end()) return found->second;
    return absl::DataLossError("it does not say where " + Quoted(key.name) + " is");
  }

  int RankOf(const Item& item) const { return RankIn(checkpoint_.summary().files[item.file].name); }

  absl::Status AddTensor(const SavedKey& key) {
    const Node& properties = key.description->Attribute("properties");
    const bool in_tuple = properties.state != nullptr && !(*properties.state)[0].Name().empty();
    const Node& type = in_tuple ? (*properties.state)[0] : properties.Attribute("dtype");
    const std::optional<DType> dtype = DTypeNamed(type.ShortName());
    if (!dtype) {
      merge_.Add(
          {rank_,
           {.path = key.path, .value = OpaqueValue("a tensor of " + std::string(type.Name()))}});
      return absl::OkStatus();
    }
    RankLeaf holding{rank_, {.path = key.path, .kind = TorchLeaf::Kind::kShards, .dtype = *dtype}};
    SK_ASSIGN_OR_RETURN(holding.leaf.shape,
                        key.description->Attribute("size").Counts("a tensor's shape"));
    SK_RETURN_IF_ERROR(AsDamage(CheckShape(holding.leaf.shape)));
    const std::vector<const Node*>& chunks = key.description->Attribute("chunks").items;
    for (const Node* chunk : chunks) {
      if (++chunks_ > MostVisits(graphs_.back()))
        return absl::DataLossError("it has too many chunks");
      Box box;
      SK_ASSIGN_OR_RETURN(box.offset, chunk->Attribute("offsets").Counts("a chunk's offset"));
      SK_ASSIGN_OR_RETURN(box.shape, chunk->Attribute("sizes").Counts("a chunk's shape"));
      if (std::ranges::count(box.shape, 0) > 0) continue;
      SK_ASSIGN_OR_RETURN(const Item item, ItemOf(key, box.offset));
      // A single whole chunk may be each rank's own tensor, if the ranks saved without collectives.
      if (chunks.size() == 1 && box.shape == holding.leaf.shape)
        holding.leaf.kind = TorchLeaf::Kind::kTensor;
      holding.parts.push_back({{{alone_ ? rank_ : RankOf(item), std::move(box)}, item.file, item}});
    }
    merge_.Add(std::move(holding));
    return absl::OkStatus();
  }

  // Adds a key that DCP stored as a pickled object. The object may be anything, tensors included,
  // and only opening its archive in the data file tells.
  absl::Status AddObject(const SavedKey& key) {
    absl::StatusOr<Item> item = ItemOf(key, {});
    if (!item.ok()) return checkpoint_.Blame(metadata_, item.status());
    item->run.most = pickle::kLargestPickle;
    SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint_.Handle(item->file));
    return checkpoint_.BlameAny(item->file, AddLeaves(key, *item, *handle));
  }

  absl::Status AddLeaves(const SavedKey& key, const Item& item, ReadFile& handle) {
    absl::StatusOr<OpenItem> open = item.Open(handle, checkpoint_);
    if (!open.ok()) return Within(Quoted(key.name), open.status());
    pickle::Graph& graph = open->opened.graph;
    Path path = key.path;
    // Megatron wraps each object in a list.
    if (is_megatron_ && IsShardedObject(key.name) && graph.root->kind == Node::Kind::kList &&
        graph.root->items.size() == 1) {
      graph.root = graph.root->items[0];
      // The common state gets the key that it has when Megatron saves it as common.pt.
      if (key.name == "common_state/shard_0_1") {
        path.back() = "common";
        if (base_.empty()) checkpoint_.quirks().side_parts.emplace_back("common");
      }
    }
    SK_ASSIGN_OR_RETURN(TorchTree tree, TreeOf(graph, path));
    checkpoint_.AddNotes(std::move(tree.notes));
    for (TorchLeaf& leaf : tree.leaves) {
      if (leaf.kind == TorchLeaf::Kind::kReference)
        return absl::DataLossError("it refers to another file");
      RankLeaf holding{rank_};
      for (auto& [box, tensor] : std::exchange(leaf.parts, {})) {
        SK_ASSIGN_OR_RETURN(const StoredElements elements, item.Locate(*open, tensor));
        holding.parts.push_back(
            {{{rank_, std::move(box)}, item.file, ForeignReader::At(elements)}});
      }
      holding.leaf = std::move(leaf);
      merge_.Add(std::move(holding));
    }
    return absl::OkStatus();
  }

  ForeignReader& checkpoint_;
  Path base_;
  // Whether each rank has written a metadata file of its own.
  bool alone_;
  // Whether the folder is one of Megatron's, in its format torch_dist.
  bool is_megatron_;
  RankMerge merge_;
  // The parsed metadata files, which own the text that the string_views below point into.
  std::vector<pickle::Graph> graphs_;
  absl::flat_hash_map<std::string_view, int> file_named_;
  // The remaining fields describe the metadata file that is being read.
  int metadata_ = 0;
  int rank_ = 0;
  std::vector<SavedKey> keys_;
  absl::flat_hash_map<std::pair<std::string_view, Dims>, Item> items_;
  int64_t chunks_ = 0;
};

}  // namespace

bool IsDcpMetadata(const std::string& name) {
  return name == kMetadataName || (name.starts_with("__") && name.ends_with(kMetadataName));
}

absl::Status AddDcp(ForeignReader& checkpoint, const std::vector<std::string>& names,
                    const Path& base) {
  checkpoint.quirks().omits_empty_maps = true;
  std::vector<std::string> own = {kMetadataName};
  const bool alone = std::ranges::count(names, kMetadataName) == 0;
  if (alone) {
    own.clear();
    std::ranges::copy_if(names, std::back_inserter(own), IsDcpMetadata);
    std::ranges::stable_sort(own, {}, RankIn);
  }
  Reader reader(checkpoint, base, alone, std::ranges::count(names, "metadata.json") > 0);
  for (const std::string& name : own) SK_RETURN_IF_ERROR(reader.AddMetadata(name));
  return reader.Finish();
}

}  // namespace shardkeep

// Defines EncodeCatalog, DecodeCatalog and ScanCatalog of catalog.h, which convert a Catalog to and
// from the message in proto/index.proto. The index stores a catalog in that form, which OpenNative
// decodes, and dcp/save/ and dcp/load/ send one between ranks.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/planner/proto_rows.h"

namespace shardkeep {
namespace {

constexpr char kWhat[] = "the catalog";
constexpr int kEntries = proto::Catalog::kEntriesFieldNumber;

class Encoder {
 public:
  explicit Encoder(proto::Catalog& out) : out_(out) {}

  // Fills in `stored`, and adds what it refers to to the catalog.
  void Add(const Entry& entry, proto::Entry& stored) {
    LeafToProto(entry.path, entry.kind, entry.dtype, entry.shape, stored);
    if (entry.holders != nullptr) {
      const auto [number, added] = holders_.Add(entry.holders.get());
      if (added)
        out_.add_holders()->mutable_ranks()->Add(entry.holders->begin(), entry.holders->end());
      stored.set_holders(number + 1);
    }
    if (entry.tied_to >= 0) {
      stored.clear_dtype();
      stored.clear_shape();
      stored.set_kind(proto::Entry::ALIAS);
      stored.set_target(entry.tied_to);
      return;
    }
    stored.set_copies(NumberOf(*entry.copies));
    stored.set_first_replica(entry.rule.first_replica);
    stored.set_cuts(entry.rule.cuts);
    stored.set_cut_dim(entry.rule.cut_dim);
    stored.set_interchangeable(entry.interchangeable);
  }

 private:
  int NumberOf(const Copies& copies) {
    const auto [number, added] = copies_.Add(&copies);
    if (!added) return number;
    proto::Copies& stored = *out_.add_copies();
    for (const Layout& layout : copies.layouts) {
      if (layout.is_whole()) {
        stored.add_ranks(layout.lowest_rank());
      } else {
        stored.add_layouts(NumberOf(layout));
      }
    }
    stored.mutable_keys()->Add(copies.keys.begin(), copies.keys.end());
    return number;
  }

  int NumberOf(const Layout& layout) {
    const auto [number, added] = layouts_.Add({layout.on_mesh(), layout.table()});
    if (!added) return number;
    proto::Layout& stored = *out_.add_layouts();
    if (layout.on_mesh() != nullptr) {
      MeshLayoutToProto(*layout.on_mesh(), meshes_, *out_.mutable_meshes(),
                        *stored.mutable_on_mesh());
      return number;
    }
    const BoxTable& table = *layout.table();
    proto::BoxTable& boxes = *stored.mutable_boxes();
    boxes.mutable_shape()->Add(table.shape().begin(), table.shape().end());
    for (const Piece& piece : table.pieces()) {
      boxes.add_ranks(piece.rank);
      AppendBox(piece.box, *boxes.mutable_offsets(), *boxes.mutable_extents());
    }
    return number;
  }

  proto::Catalog& out_;
  Interner<const Copies*> copies_;
  Interner<std::pair<const MeshLayout*, const BoxTable*>> layouts_;
  Interner<Mesh> meshes_;
  Interner<const std::vector<int>*> holders_;
};

absl::StatusOr<Layout> DecodeLayout(const proto::Layout& in, const std::vector<Mesh>& meshes) {
  if (in.has_on_mesh()) {
    SK_ASSIGN_OR_RETURN(MeshLayout layout, MeshLayoutFromProto(in.on_mesh(), meshes));
    return Layout(std::move(layout));
  }
  if (!in.has_boxes()) return absl::DataLossError("a layout is of an unknown kind");
  const proto::BoxTable& boxes = in.boxes();
  std::vector<Piece> pieces;
  int position = 0;
  for (const int rank : boxes.ranks()) {
    SK_ASSIGN_OR_RETURN(Box box,
                        TakeBox(boxes.offsets(), boxes.extents(), boxes.shape_size(), position));
    pieces.push_back({rank, std::move(box)});
  }
  SK_ASSIGN_OR_RETURN(auto table, BoxTable::Create(Dims(boxes.shape().begin(), boxes.shape().end()),
                                                   std::move(pieces)));
  return Layout(std::move(table));
}

absl::StatusOr<Copies> DecodeCopies(const proto::Copies& in, const std::vector<Layout>& layouts) {
  Copies copies;
  copies.keys.assign(in.keys().begin(), in.keys().end());
  int previous = -1;
  for (const int rank : in.ranks()) {
    if (rank <= previous || rank >= kMaxRanks) {
      return absl::DataLossError("a list of ranks is out of order or out of range");
    }
    copies.layouts.emplace_back(previous = rank);
  }
  for (const int layout : in.layouts()) {
    if (layout < 0 || layout >= std::ssize(layouts)) {
      return absl::DataLossError("a copy refers to a layout that is not listed");
    }
    copies.layouts.push_back(layouts[layout]);
  }
  if (copies.layouts.empty()) return absl::DataLossError("a list of copies is empty");
  std::ranges::stable_sort(copies.layouts, {}, &Layout::lowest_rank);
  return copies;
}

absl::Status BadTie() {
  return absl::DataLossError("it is tied to something other than an earlier tensor");
}

absl::Status CheckCopies(const Entry& entry) {
  const Copies& copies = *entry.copies;
  if (copies.keys.size() != (entry.kind == EntryKind::kPerRank ? copies.layouts.size() : 0)) {
    return absl::DataLossError("its keys do not match its copies");
  }
  for (const Layout& layout : copies.layouts) {
    if (entry.kind != EntryKind::kTensor && !layout.is_whole()) {
      return absl::DataLossError("it is a value, and has a tensor's layout");
    }
    SK_RETURN_IF_ERROR(layout.Validate(entry.shape, entry.rule));
  }
  return absl::OkStatus();
}

// Fills in where `entry` is stored: its copies and writer rule, or the position of the entry that
// it is tied to. `number` is its own position.
absl::Status Resolve(const proto::Entry& in, int number,
                     const std::vector<std::shared_ptr<const Copies>>& copies, Entry& entry) {
  if (in.kind() == proto::Entry::ALIAS) {
    entry.tied_to = in.target();
    return in.target() >= 0 && in.target() < number ? absl::OkStatus() : BadTie();
  }
  if (in.copies() < 0 || in.copies() >= std::ssize(copies)) {
    return absl::DataLossError("it refers to copies that are not listed");
  }
  entry.copies = copies[in.copies()];
  entry.rule = {in.first_replica(), in.cuts(), in.cut_dim()};
  return CheckCopies(entry);
}

absl::StatusOr<Catalog> Scan(const Rows& rows, absl::FunctionRef<absl::Status(int, Entry)> take) {
  proto::Catalog in;
  SK_RETURN_IF_ERROR(Parse(rows.rest, kWhat, in));
  if (in.world_size() < 1 || in.world_size() > kMaxRanks) {
    return absl::DataLossError(absl::StrCat("the world size is ", in.world_size()));
  }
  SK_ASSIGN_OR_RETURN(const std::vector<Mesh> meshes, MeshesFromProto(in.meshes()));
  std::vector<Layout> layouts;
  for (const proto::Layout& stored : in.layouts()) {
    SK_ASSIGN_OR_RETURN(Layout layout, DecodeLayout(stored, meshes));
    layouts.push_back(std::move(layout));
  }
  std::vector<std::shared_ptr<const Copies>> copies;
  for (const proto::Copies& stored : in.copies()) {
    SK_ASSIGN_OR_RETURN(Copies decoded, DecodeCopies(stored, layouts));
    copies.push_back(std::make_shared<const Copies>(std::move(decoded)));
  }
  std::vector<std::shared_ptr<const std::vector<int>>> holders = {nullptr};
  for (const proto::Ranks& stored : in.holders()) {
    if (!std::ranges::is_sorted(stored.ranks())) {
      return absl::DataLossError("a list of ranks is out of order");
    }
    holders.push_back(
        std::make_shared<const std::vector<int>>(stored.ranks().begin(), stored.ranks().end()));
  }

  Catalog catalog{.world_size = in.world_size(),
                  .quirks = {in.saves_first_ranks(),
                             in.omits_empty_maps(),
                             {in.side_parts().begin(), in.side_parts().end()},
                             {in.left_out().begin(), in.left_out().end()},
                             in.damaged_part(),
                             in.free_of_pickles(),
                             in.lacks_versions()}};
  SK_ASSIGN_OR_RETURN(catalog.notes, NotesFromProto(in.notes()));
  RowParser<proto::Entry> parser;
  for (int e = 0; e < std::ssize(rows.rows); ++e) {
    SK_ASSIGN_OR_RETURN(const proto::Entry* const stored, parser.Parse(rows.rows[e], kWhat));
    SK_ASSIGN_OR_RETURN(Entry entry, LeafFromProto(*stored));
    if (const absl::Status status = Resolve(*stored, e, copies, entry); !status.ok()) {
      return Within(Quoted(entry.path), status);
    }
    if (stored->holders() < 0 || stored->holders() >= std::ssize(holders)) {
      return absl::DataLossError(Quoted(entry.path) + " refers to holders that are not listed");
    }
    entry.holders = holders[stored->holders()];
    SK_RETURN_IF_ERROR(take(e, std::move(entry)));
  }
  return catalog;
}

absl::StatusOr<Catalog> Decode(const Rows& rows) {
  std::vector<Entry> entries;
  entries.reserve(rows.rows.size());
  PathTree tree;
  tree.Reserve(rows.rows.size());
  const auto add = [&](int /*number*/, Entry entry) {
    SK_RETURN_IF_ERROR(tree.Attach(entry.path, 0));
    if (const int target = entry.tied_to; target >= 0) {
      if (entries[target].kind != EntryKind::kTensor || entries[target].tied_to >= 0) {
        return Within(Quoted(entry.path), BadTie());
      }
      const Entry tied = std::exchange(entry, entries[target]);
      entry.path = tied.path;
      entry.holders = tied.holders;
      entry.tied_to = target;
    }
    entries.push_back(std::move(entry));
    return absl::OkStatus();
  };
  SK_ASSIGN_OR_RETURN(Catalog catalog, Scan(rows, add));
  SK_RETURN_IF_ERROR(tree.Validate());
  catalog.entries = std::move(entries);
  return catalog;
}

}  // namespace

std::string EncodeCatalog(const Catalog& catalog) {
  proto::Catalog out;
  out.set_world_size(catalog.world_size);
  std::string bytes = out.SerializeAsString();
  out.Clear();
  out.set_saves_first_ranks(catalog.quirks.saves_first_ranks);
  out.set_omits_empty_maps(catalog.quirks.omits_empty_maps);
  for (const std::string& part : catalog.quirks.side_parts) out.add_side_parts(part);
  for (const std::string& note : catalog.quirks.left_out) out.add_left_out(note);
  out.set_damaged_part(catalog.quirks.damaged_part);
  out.set_free_of_pickles(catalog.quirks.free_of_pickles);
  out.set_lacks_versions(catalog.quirks.lacks_versions);
  NotesToProto(catalog.notes, *out.mutable_notes());
  Encoder encoder(out);
  RowWriter<proto::Entry> rows(kEntries, bytes);
  for (const Entry& entry : catalog.entries) {
    rows.Add([&](proto::Entry& stored) { encoder.Add(entry, stored); });
  }
  bytes += out.SerializeAsString();
  return bytes;
}

absl::StatusOr<Catalog> DecodeCatalog(std::string_view bytes) {
  SK_ASSIGN_OR_RETURN(const Rows rows, Rows::Of(bytes, kEntries, kWhat));
  absl::StatusOr<Catalog> catalog = Decode(rows);
  if (!catalog.ok()) return AsDamage(catalog.status());
  return catalog;
}

absl::StatusOr<Catalog> ScanCatalog(std::string_view bytes,
                                    absl::FunctionRef<absl::Status(int, Entry)> take) {
  SK_ASSIGN_OR_RETURN(const Rows rows, Rows::Of(bytes, kEntries, kWhat));
  return Scan(rows, take);
}

}  // namespace shardkeep

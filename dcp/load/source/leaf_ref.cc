#include "shardkeep/dcp/load/source/leaf_ref.h"

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/dcp/state/value_codec.h"

namespace shardkeep {

LeafRef LeafRef::Of(CheckpointReader& checkpoint, int entry, int copy) {
  return {&checkpoint, &checkpoint.catalog(), entry, copy, 0, &checkpoint.catalog().entries[entry]};
}

LeafRef LeafRef::Inside(const Catalog& subtree, int leaf_number) const {
  return {checkpoint,
          catalog,
          entry,
          copy,
          subtree.StoredAs(leaf_number) + 1,
          &subtree.entries[leaf_number]};
}

std::string LeafRef::Name() const {
  const Entry& whole = catalog->entries[entry];
  if (whole.kind != EntryKind::kPerRank && !whole.differs()) return Dotted(whole.path);
  return Dotted(whole.path) + "[rank " + std::to_string(writer()) + "]";
}

absl::Status LeafRef::Blame(const absl::Status& damage) const {
  absl::Status named = Within(Quoted(catalog->entries[entry].path), damage);
  if (checkpoint == nullptr) return named;
  SK_ASSIGN_OR_RETURN(const Extent extent, Locate());
  return checkpoint->Blame(extent.file, named);
}

absl::StatusOr<Extent> LeafRef::Locate() const {
  return checkpoint->Locate(entry, part, {writer(), Box()});
}

absl::Status LeafRef::Add(ReadRequest request, std::vector<ReadRequest>& requests) const {
  request.entry = entry;
  request.part = part;
  request.key = &leaf->path;
  if (checkpoint != nullptr) {
    SK_RETURN_IF_ERROR(shardkeep::Locate(*checkpoint, request));
    if (request.bytes != nullptr) request.WantBytes(request.extent.size);
  }
  requests.push_back(std::move(request));
  return absl::OkStatus();
}

absl::Status LeafRef::RequestBytes(std::string& bytes, std::vector<ReadRequest>& requests) const {
  return Add({.shared = true, .writer = writer(), .bytes = &bytes}, requests);
}

absl::StatusOr<State> LeafRef::Decode(std::string_view bytes) const {
  absl::StatusOr<State> value = DecodeValue(bytes);
  if (!value.ok()) return Blame(value.status());
  return value;
}

absl::StatusOr<Catalog> LeafRef::ReadSubtree() const {
  std::string bytes;
  std::vector<ReadRequest> requests;
  SK_RETURN_IF_ERROR(RequestBytes(bytes, requests));
  SK_RETURN_IF_ERROR(ReadHere(*checkpoint, requests));
  absl::StatusOr<Catalog> subtree = DecodeCatalog(bytes);
  if (!subtree.ok()) return Blame(subtree.status());
  for (int k = 0; k < std::ssize(subtree->entries); ++k) {
    const Entry& inner = subtree->entries[k];
    SK_ASSIGN_OR_RETURN(const Extent extent, Inside(*subtree, k).Locate());
    if (inner.kind == EntryKind::kPerRank || inner.differs() ||
        !inner.copies->layouts[0].is_whole() ||
        (inner.kind == EntryKind::kTensor && extent.size != inner.bytes())) {
      return Blame(absl::DataLossError("its leaf " + Quoted(inner.path) + " is invalid"));
    }
  }
  return subtree;
}

absl::Status LeafRef::Request(const Region& into, bool shared,
                              std::vector<ReadRequest>& requests) const {
  if (part > 0) {
    return Add(
        {.piece = Box::Whole(leaf->shape), .dtype = leaf->dtype, .into = into, .writer = writer()},
        requests);
  }
  for (auto& [rank, box] : PiecesToRead(*leaf, copy, into.box)) {
    SK_RETURN_IF_ERROR(Add({.piece = std::move(box),
                            .dtype = leaf->dtype,
                            .into = into,
                            .shared = shared,
                            .writer = rank},
                           requests));
  }
  return absl::OkStatus();
}

absl::Status LeafRef::RequestWhole(const Region& into, std::vector<ReadRequest>& requests) const {
  if (checkpoint != nullptr || part > 0) return Request(into, false, requests);
  return Add({.dtype = leaf->dtype, .into = into, .unsplit = leaf, .copy = copy}, requests);
}

absl::Status LeafRef::RequestElements(const Box& box, Range elements, DType dtype, std::byte* out,
                                      std::vector<ReadRequest>& requests) const {
  for (const Box& run : FlatRangeBoxes(box, elements)) {
    SK_RETURN_IF_ERROR(Request(Region::Packed(run, out, dtype), false, requests));
    out += run.Volume() * SizeOf(dtype);
  }
  return absl::OkStatus();
}

bool LeafRef::IsSameData(const LeafRef& other) const {
  return catalog == other.catalog && copy == other.copy && part == other.part &&
         catalog->StoredAs(entry) == catalog->StoredAs(other.entry);
}

absl::StatusOr<std::vector<State>> ReadValues(const std::vector<LeafRef>& values) {
  std::vector<std::string> bytes(values.size());
  std::vector<ReadRequest> requests;
  for (size_t i = 0; i < values.size(); ++i) {
    SK_RETURN_IF_ERROR(values[i].RequestBytes(bytes[i], requests));
  }
  if (!values.empty()) SK_RETURN_IF_ERROR(ReadHere(*values[0].checkpoint, requests));
  std::vector<State> decoded(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const std::string encoded = std::move(bytes[i]);
    SK_ASSIGN_OR_RETURN(decoded[i], values[i].Decode(encoded));
  }
  return decoded;
}

}  // namespace shardkeep

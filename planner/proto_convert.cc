#include "shardkeep/planner/proto_convert.h"

#include <climits>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

void KeyToProto(const Key& key, proto::Key& out) {
  switch (key.kind()) {
    case Key::Kind::kName:
      return out.set_name(key.name());
    case Key::Kind::kNumber:
      return out.set_number(key.number());
    case Key::Kind::kListIndex:
      return out.set_list_index(key.number());
    case Key::Kind::kTupleIndex:
      return out.set_tuple_index(key.number());
  }
}

absl::StatusOr<Key> KeyFromProto(const proto::Key& in) {
  switch (in.kind_case()) {
    case proto::Key::kName:
      return Key(in.name());
    case proto::Key::kNumber:
      return Key(in.number());
    case proto::Key::kListIndex:
      return Key(Key::Kind::kListIndex, in.list_index());
    case proto::Key::kTupleIndex:
      return Key(Key::Kind::kTupleIndex, in.tuple_index());
    default:
      return absl::DataLossError("a path has a step of unknown kind");
  }
}

absl::StatusOr<Path> PathFromProto(const google::protobuf::RepeatedPtrField<proto::Key>& in) {
  if (std::cmp_greater(in.size(), kMaxDepth)) {
    return absl::DataLossError("a path is nested too deeply");
  }
  Path path;
  path.reserve(in.size());
  for (const proto::Key& step : in) {
    SK_ASSIGN_OR_RETURN(Key key, KeyFromProto(step));
    path.push_back(std::move(key));
  }
  return path;
}

}  // namespace

void NotesToProto(const std::vector<Note>& notes, NoteList& out) {
  for (const Note& note : notes) {
    proto::Note& stored = *out.Add();
    for (const Key& key : note.path) KeyToProto(key, *stored.add_path());
    stored.set_topic(note.topic);
    stored.set_value(note.value);
  }
}

absl::StatusOr<std::vector<Note>> NotesFromProto(const NoteList& in) {
  std::vector<Note> notes;
  for (const proto::Note& stored : in) {
    SK_ASSIGN_OR_RETURN(Path path, PathFromProto(stored.path()));
    notes.push_back({std::move(path), stored.topic(), stored.value()});
  }
  return notes;
}

absl::Status Parse(std::string_view bytes, const char* what,
                   google::protobuf::MessageLite& message) {
  if (bytes.size() > INT_MAX ||
      !message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return absl::DataLossError(absl::StrCat(what, " cannot be parsed"));
  }
  return absl::OkStatus();
}

void LeafToProto(const Path& path, EntryKind kind, DType dtype, const Dims& shape,
                 proto::Entry& out) {
  for (const Key& key : path) KeyToProto(key, *out.add_path());
  if (kind == EntryKind::kTensor) {
    out.set_dtype(ToString(dtype));
    out.mutable_shape()->Add(shape.begin(), shape.end());
  } else {
    out.set_kind(kind == EntryKind::kValue ? proto::Entry::VALUE : proto::Entry::PER_RANK);
  }
}

absl::StatusOr<Entry> LeafFromProto(const proto::Entry& in) {
  Entry entry{.interchangeable = in.interchangeable()};
  SK_ASSIGN_OR_RETURN(entry.path, PathFromProto(in.path()));
  switch (in.kind()) {
    case proto::Entry::VALUE:
      entry.kind = EntryKind::kValue;
      return entry;
    case proto::Entry::PER_RANK:
      entry.kind = EntryKind::kPerRank;
      return entry;
    case proto::Entry::ALIAS:
      return entry;
    case proto::Entry::TENSOR:
      break;
    default:
      return absl::DataLossError(absl::StrCat(Quoted(entry.path), " is of an unknown kind"));
  }
  const std::optional<DType> dtype = DTypeNamed(in.dtype());
  if (!dtype) {
    return absl::DataLossError(
        absl::StrCat(Quoted(entry.path), " has the unknown dtype ", Quoted(in.dtype())));
  }
  entry.dtype = *dtype;
  entry.shape.assign(in.shape().begin(), in.shape().end());
  if (const absl::Status status = CheckShape(entry.shape); !status.ok()) {
    return Within(Quoted(entry.path), status);
  }
  return entry;
}

void MeshLayoutToProto(const MeshLayout& layout, Interner<Mesh>& seen, MeshList& meshes,
                       proto::MeshLayout& out) {
  const Mesh& mesh = layout.mesh;
  const auto [number, added] = seen.Add(mesh);
  if (added) {
    proto::Mesh& stored = *meshes.Add();
    stored.mutable_shape()->Add(mesh.shape().begin(), mesh.shape().end());
    stored.mutable_ranks()->Add(mesh.listed_ranks().begin(), mesh.listed_ranks().end());
    for (const std::string& name : mesh.axis_names()) stored.add_axis_names(name);
  }
  out.set_mesh(number);
  for (const Placement& placement : layout.placements) {
    proto::Placement& stored = *out.add_placements();
    if (placement.kind == Placement::Kind::kShard) {
      stored.set_kind(proto::Placement::SHARD);
      stored.set_dim(placement.dim);
      stored.set_split_factor(placement.split_factor);
    } else if (placement.kind == Placement::Kind::kAssumedReplica) {
      stored.set_kind(proto::Placement::ASSUMED_REPLICA);
    }
  }
}

absl::StatusOr<std::vector<Mesh>> MeshesFromProto(const MeshList& in) {
  std::vector<Mesh> meshes;
  for (const proto::Mesh& mesh : in) {
    meshes.emplace_back(Dims(mesh.shape().begin(), mesh.shape().end()),
                        std::vector(mesh.ranks().begin(), mesh.ranks().end()),
                        std::vector(mesh.axis_names().begin(), mesh.axis_names().end()));
    SK_RETURN_IF_ERROR(meshes.back().status());
  }
  return meshes;
}

absl::StatusOr<MeshLayout> MeshLayoutFromProto(const proto::MeshLayout& in,
                                               const std::vector<Mesh>& meshes) {
  if (in.mesh() < 0 || in.mesh() >= std::ssize(meshes)) {
    return absl::DataLossError("a layout refers to a mesh that is not listed");
  }
  MeshLayout layout{meshes[in.mesh()], {}};
  for (const proto::Placement& placement : in.placements()) {
    switch (placement.kind()) {
      case proto::Placement::REPLICATE:
        layout.placements.push_back(Replicate());
        break;
      case proto::Placement::SHARD:
        layout.placements.push_back(StridedShard(placement.dim(), placement.split_factor()));
        break;
      case proto::Placement::ASSUMED_REPLICA:
        layout.placements.push_back(AssumedReplica());
        break;
      default:
        return absl::DataLossError("a layout has a placement of unknown kind");
    }
  }
  return layout;
}

void AppendBox(const Box& box, Int64Column& offsets, Int64Column& extents) {
  offsets.Add(box.offset.begin(), box.offset.end());
  extents.Add(box.shape.begin(), box.shape.end());
}

absl::StatusOr<Box> TakeBox(const Int64Column& offsets, const Int64Column& extents, int ndim,
                            int& position) {
  if (ndim < 0 || ndim > offsets.size() - position || ndim > extents.size() - position) {
    return absl::DataLossError("a list of boxes ends early");
  }
  const int start = std::exchange(position, position + ndim);
  return Box{Dims(offsets.begin() + start, offsets.begin() + position),
             Dims(extents.begin() + start, extents.begin() + position)};
}

}  // namespace shardkeep

// Conversions between the planner's types and the protobuf messages that catalogs, descriptions and
// footers share. catalog_codec.cc, description.cc, survey.cc and storage/native/ call them, and
// dcp/ uses Parse for its own messages. The functions that decode return an error for invalid
// input.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/base/interner.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/proto/index.pb.h"

namespace shardkeep {

using Int64Column = google::protobuf::RepeatedField<int64_t>;
using MeshList = google::protobuf::RepeatedPtrField<proto::Mesh>;

// Returns an empty message that `arena` owns. Its parts are allocated in the arena too, which saves
// time when it has thousands.
template <typename Message>
Message& NewMessage(google::protobuf::Arena& arena) {
  return *static_cast<Message*>(Message::default_instance().New(&arena));
}

// Parses `bytes` into `message`. Returns DataLoss, naming `what`, if they are not such a message.
absl::Status Parse(std::string_view bytes, const char* what,
                   google::protobuf::MessageLite& message);

// Writes the path and kind of an entry into `out`, and for a tensor also its type and shape.
void LeafToProto(const Path& path, EntryKind kind, DType dtype, const Dims& shape,
                 proto::Entry& out);
// Returns an Entry with the fields that LeafToProto writes, and `interchangeable`. The caller fills
// in where it is stored.
absl::StatusOr<Entry> LeafFromProto(const proto::Entry& in);

using NoteList = google::protobuf::RepeatedPtrField<proto::Note>;
void NotesToProto(const std::vector<Note>& notes, NoteList& out);
absl::StatusOr<std::vector<Note>> NotesFromProto(const NoteList& in);

// Writes `layout` into `out`, which refers to its mesh by position in `meshes`. Appends the mesh to
// `meshes` unless `seen` has it.
void MeshLayoutToProto(const MeshLayout& layout, Interner<Mesh>& seen, MeshList& meshes,
                       proto::MeshLayout& out);
absl::StatusOr<std::vector<Mesh>> MeshesFromProto(const MeshList& in);
absl::StatusOr<MeshLayout> MeshLayoutFromProto(const proto::MeshLayout& in,
                                               const std::vector<Mesh>& meshes);

// Appends the offset and the shape of `box` to two columns of numbers.
void AppendBox(const Box& box, Int64Column& offsets, Int64Column& extents);
// Returns the box of `ndim` dimensions that starts at `position` in both columns, and advances
// `position` past it.
absl::StatusOr<Box> TakeBox(const Int64Column& offsets, const Int64Column& extents, int ndim,
                            int& position);

}  // namespace shardkeep

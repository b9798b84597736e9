// Conversions between planner types and the messages that catalogs and descriptions share.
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

// A message whose parts are allocated in `arena` too, which pays when it has thousands.
template <typename Message>
Message& NewMessage(google::protobuf::Arena& arena) {
  return *static_cast<Message*>(Message::default_instance().New(&arena));
}

// DataLoss, naming `what`, if the bytes are not such a message.
absl::Status Parse(std::string_view bytes, const char* what,
                   google::protobuf::MessageLite& message);

// The path and kind of an entry, and the type and shape of a tensor.
void LeafToProto(const Path& path, EntryKind kind, DType dtype, const Dims& shape,
                 proto::Entry& out);
absl::StatusOr<Entry> LeafFromProto(const proto::Entry& in);

using NoteList = google::protobuf::RepeatedPtrField<proto::Note>;
void NotesToProto(const std::vector<Note>& notes, NoteList& out);
absl::StatusOr<std::vector<Note>> NotesFromProto(const NoteList& in);

// Adds the layout's mesh to `meshes` unless `seen` has it.
void MeshLayoutToProto(const MeshLayout& layout, Interner<Mesh>& seen, MeshList& meshes,
                       proto::MeshLayout& out);
absl::StatusOr<std::vector<Mesh>> MeshesFromProto(const MeshList& in);
absl::StatusOr<MeshLayout> MeshLayoutFromProto(const proto::MeshLayout& in,
                                               const std::vector<Mesh>& meshes);

// Boxes in two columns.
void AppendBox(const Box& box, Int64Column& offsets, Int64Column& extents);
// Reads the box at `position` and moves past it.
absl::StatusOr<Box> TakeBox(const Int64Column& offsets, const Int64Column& extents, int ndim,
                            int& position);

}  // namespace shardkeep

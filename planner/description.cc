#include "shardkeep/planner/description.h"

#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {

Description DescribeLeaves(const std::vector<LeafSpec>& leaves, const std::vector<Note>& notes) {
  google::protobuf::Arena arena;
  auto& common = NewMessage<proto::Description>(arena);
  proto::Particulars own;
  Interner<MeshLayout> layouts;
  Interner<Mesh> meshes;
  for (int i = 0; i < std::ssize(leaves); ++i) {
    const LeafSpec& leaf = leaves[i];
    LeafToProto(leaf.path, leaf.kind, leaf.dtype, leaf.shape, *common.add_entries());
    common.mutable_entries(i)->set_interchangeable(leaf.is_buffer);
    if (leaf.has_pickles) common.set_has_pickles(true);
    common.add_tied_to(leaf.tied_to);
    common.add_layout_of(0);
    if (leaf.on_mesh != nullptr) {
      const auto [number, added] = layouts.Add(*leaf.on_mesh);
      if (added) {
        MeshLayoutToProto(*leaf.on_mesh, meshes, *common.mutable_meshes(), *common.add_layouts());
      }
      common.set_layout_of(i, number);
      common.add_holdings(proto::Description::ON_MESH);
    } else if (leaf.boxes) {
      for (const Box& box : *leaf.boxes) {
        own.add_box_leaves(i);
        AppendBox(box, *own.mutable_box_offsets(), *own.mutable_box_extents());
      }
      common.add_holdings(proto::Description::BOXES);
    } else {
      common.add_holdings(leaf.empty_container ? proto::Description::EMPTY_CONTAINER
                                               : proto::Description::WHOLE);
    }
    if (leaf.key) {
      own.add_keyed_leaves(i);
      own.add_keys(*leaf.key);
    }
  }
  NotesToProto(notes, *common.mutable_notes());
  return {common.SerializeAsString(), own.SerializeAsString()};
}

}  // namespace shardkeep

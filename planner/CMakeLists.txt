shardkeep_library(planner
  SOURCES box.cc box_table.cc catalog.cc catalog_codec.cc description.cc distribution.cc dtype.cc
          layout.cc mesh.cc mesh_layout.cc path.cc path_tree.cc proto_convert.cc proto_rows.cc
          reader_choice.cc relayout.cc replica_check.cc sharding.cc survey.cc writer_choice.cc
  HEADERS box.h dtype.h mesh.h mesh_layout.h note.h path.h sharding.h
  PUBLIC shardkeep_base absl::flat_hash_set absl::inlined_vector absl::int128 absl::node_hash_set
         absl::span
  PRIVATE shardkeep_proto)
shardkeep_expose_headers(shardkeep_planner)

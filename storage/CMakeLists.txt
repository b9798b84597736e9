find_package(nlohmann_json 3 QUIET)
shardkeep_require(nlohmann_json_FOUND "nlohmann/json 3" nlohmann-json3-dev nlohmann_json)
find_path(ZSTD_INCLUDE_DIR zstd.h)
find_library(ZSTD_LIBRARY zstd)
shardkeep_require(ZSTD_INCLUDE_DIR Zstandard libzstd-dev zstd)

shardkeep_library(storage
  SOURCES checkpoint_reader.cc crc_ledger.cc output_file.cc
          destinations/export_destination.cc destinations/folder_destination.cc
          destinations/run_destination.cc
          foreign/compression.cc foreign/decompression_cache.cc foreign/foreign_reader.cc
          foreign/framed_file.cc foreign/json_values.cc foreign/module_notes.cc
          foreign/stored_elements.cc
          foreign/deepspeed/tag_folder.cc foreign/deepspeed/zero_layout.cc
          foreign/deepspeed/zero_optimizer.cc foreign/deepspeed/zero_reader.cc
          foreign/folders/assets.cc foreign/folders/file_names.cc foreign/folders/trainer_parts.cc
          foreign/hugging_face/folder_reader.cc foreign/hugging_face/folder_writer.cc
          foreign/hugging_face/missing_ranks.cc foreign/hugging_face/recipe.cc
          foreign/hugging_face/safetensors_reader.cc foreign/hugging_face/safetensors_writer.cc
          foreign/torch/archive.cc foreign/torch/archive_file.cc foreign/torch/script_reader.cc
          foreign/torch/copy_comparison.cc foreign/torch/dcp_reader.cc
          foreign/torch/dcp_writer.cc foreign/torch/file_reader.cc foreign/torch/file_writer.cc
          foreign/torch/object_tree.cc foreign/torch/pickle_parser.cc foreign/torch/pickle_writer.cc
          foreign/torch/pickled_scalars.cc foreign/torch/pickled_values.cc
          foreign/torch/rank_merge.cc foreign/torch/sharded_tensors.cc foreign/torch/state_dicts.cc
          foreign/torch/tree_writer.cc foreign/torch/xla_reader.cc foreign/torch/zip.cc
          native/commit.cc native/footer.cc native/index.cc native/native_reader.cc
          run/ancestry.cc run/foreign_checkpoint.cc run/foreign_folder_search.cc
          run/foreign_pointers.cc run/foreign_run.cc run/foreign_run_order.cc
          run/held_checkpoints.cc run/lineage.cc run/open_checkpoint.cc run/retention.cc
          run/run_folder.cc run/run_listing.cc run/run_survey.cc run/saved_progress.cc
          run/tier_folder.cc
          stores/bucket_mount.cc stores/location.cc stores/mapped_file.cc stores/memory_store.cc
          stores/object_store.cc stores/posix_file.cc stores/posix_store.cc
  HEADERS assets.h location.h memory_store.h posix_store.h run.h s3_store.h store.h
  PUBLIC shardkeep_planner
  PRIVATE shardkeep_proto absl::cleanup ZLIB::ZLIB ${ZSTD_LIBRARY})
shardkeep_expose_headers(shardkeep_storage)

# The JSON library is used as headers only, so users of the installed library do not need it.
target_include_directories(shardkeep_storage SYSTEM PRIVATE ${ZSTD_INCLUDE_DIR}
  $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)

if(SHARDKEEP_WITH_S3)
  target_sources(shardkeep_storage PRIVATE
    stores/s3/aws.cc stores/s3/client.cc stores/s3/requests.cc stores/s3/settings.cc
    stores/s3/store.cc stores/s3/transport.cc stores/s3/upload_file.cc stores/s3/xml.cc)
  target_link_libraries(shardkeep_storage PRIVATE AWS::aws-c-s3 EXPAT::EXPAT)
else()
  target_sources(shardkeep_storage PRIVATE stores/s3/absent.cc)
endif()

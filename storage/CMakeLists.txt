find_package(nlohmann_json 3 QUIET)
shardkeep_require(nlohmann_json_FOUND "nlohmann/json 3" nlohmann-json3-dev nlohmann_json)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
shardkeep_require(XXHASH_INCLUDE_DIR xxHash libxxhash-dev xxhash)
find_path(ZSTD_INCLUDE_DIR zstd.h)
find_library(ZSTD_LIBRARY zstd)
shardkeep_require(ZSTD_INCLUDE_DIR Zstandard libzstd-dev zstd)
# For its CRC-32, which uses the processor's carry-less multiplication.
find_path(DEFLATE_INCLUDE_DIR libdeflate.h)
find_library(DEFLATE_LIBRARY deflate)
shardkeep_require(DEFLATE_INCLUDE_DIR libdeflate libdeflate-dev libdeflate)

shardkeep_library(storage
  SOURCES ancestry.cc assets.cc bucket_mount.cc checkpoint.cc checksum.cc commit.cc crc_ledger.cc
          export_target.cc folder_destination.cc footer.cc held_checkpoints.cc index.cc lineage.cc
          location.cc memory_store.cc object_store.cc output_file.cc parallel.cc posix_file.cc
          posix_store.cc recipe.cc retention.cc run_destination.cc run_folder.cc run_survey.cc
          writers/framed_file.cc writers/hugging_face.cc writers/pickle_writer.cc
          writers/safetensors.cc writers/state_dicts.cc writers/stock_tree.cc writers/torch_dcp.cc
          writers/torch_file.cc
          formats/copy_comparison.cc formats/elements.cc formats/folder_search.cc formats/foreign.cc
          formats/hugging_face.cc formats/json_values.cc formats/missing_ranks.cc formats/native.cc
          formats/module_notes.cc formats/pickled_scalars.cc formats/pickled_values.cc
          formats/other_checkpoint.cc formats/other_runs.cc formats/other_runs_order.cc
          formats/packing.cc formats/parts.cc formats/pickle.cc formats/rank_merge.cc
          formats/run_names.cc formats/run_pointers.cc formats/safetensors.cc
          formats/saved_progress.cc formats/torch_archive.cc formats/torch_dcp.cc
          formats/torch_files.cc formats/torch_shards.cc formats/torch_tree.cc formats/torch_xla.cc
          formats/unpacked_runs.cc formats/zip.cc
  HEADERS assets.h location.h memory_store.h posix_store.h run.h s3_store.h store.h
  PUBLIC shardkeep_planner
  PRIVATE shardkeep_proto absl::cleanup ZLIB::ZLIB ${ZSTD_LIBRARY} ${DEFLATE_LIBRARY})
shardkeep_expose_headers(shardkeep_storage)

# xxHash and the JSON library are used as headers only, so users of the installed one need neither.
target_include_directories(shardkeep_storage SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR}
  ${DEFLATE_INCLUDE_DIR}
  $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)

if(SHARDKEEP_WITH_S3)
  target_sources(shardkeep_storage PRIVATE s3/aws.cc s3/client.cc s3/requests.cc s3/settings.cc
                 s3/store.cc s3/transport.cc s3/upload_file.cc s3/xml.cc)
  target_link_libraries(shardkeep_storage PRIVATE AWS::aws-c-s3 EXPAT::EXPAT)
else()
  target_sources(shardkeep_storage PRIVATE s3/absent.cc)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(shardkeep_storage PRIVATE checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
  set_source_files_properties(checksum.cc PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_AVX2)
endif()

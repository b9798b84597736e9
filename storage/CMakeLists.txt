find_package(nlohmann_json 3 QUIET)
shardkeep_require(nlohmann_json_FOUND "nlohmann/json 3" nlohmann-json3-dev nlohmann_json)
find_path(XXHASH_INCLUDE_DIR xxhash.h)
shardkeep_require(XXHASH_INCLUDE_DIR xxHash libxxhash-dev xxhash)

shardkeep_library(storage
  SOURCES checkpoint.cc checksum.cc commit.cc footer.cc index.cc location.cc memory_store.cc
          posix_file.cc posix_store.cc retention.cc run_destination.cc run_folder.cc
          formats/hugging_face.cc formats/native.cc formats/safetensors.cc
  HEADERS location.h memory_store.h posix_store.h run.h store.h
  PUBLIC shardkeep_planner
  PRIVATE shardkeep_proto)
shardkeep_expose_headers(shardkeep_storage)

# Both are used as headers only, so that users of the installed library need neither.
target_include_directories(shardkeep_storage SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR}
  $<TARGET_PROPERTY:nlohmann_json::nlohmann_json,INTERFACE_INCLUDE_DIRECTORIES>)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(shardkeep_storage PRIVATE checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
  set_source_files_properties(checksum.cc PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_AVX2)
endif()

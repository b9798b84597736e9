find_path(XXHASH_INCLUDE_DIR xxhash.h)
shardkeep_require(XXHASH_INCLUDE_DIR xxHash libxxhash-dev xxhash)
# For its CRC-32, which uses the processor's carry-less multiplication.
find_path(DEFLATE_INCLUDE_DIR libdeflate.h)
find_library(DEFLATE_LIBRARY deflate)
shardkeep_require(DEFLATE_INCLUDE_DIR libdeflate libdeflate-dev libdeflate)

shardkeep_library(base
  SOURCES checksum.cc dynamic_library.cc parallel.cc status.cc text.cc
  PUBLIC absl::flat_hash_map absl::function_ref absl::status absl::statusor absl::str_format
         absl::strings Threads::Threads
  PRIVATE absl::cord ZLIB::ZLIB ${DEFLATE_LIBRARY} ${CMAKE_DL_LIBS})
shardkeep_expose_headers(shardkeep_base)

# xxHash is used as a header only, so users of the installed library do not need it.
target_include_directories(shardkeep_base SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${DEFLATE_INCLUDE_DIR})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(shardkeep_base PRIVATE checksum_avx2.cc)
  set_source_files_properties(checksum_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
  set_source_files_properties(checksum.cc PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_AVX2)
endif()

# Builds Abseil and Protocol Buffers into the wheel, and answers find_package for both. conda-forge's
# builds of them need a newer libstdc++ than manylinux_2_28 has. build.py has CMake include this file
# after project(), and sets WHEEL_SOURCES to the folder with the two libraries' sources.

set(protobuf_SOURCE_DIR ${WHEEL_SOURCES}/protobuf)
include(${protobuf_SOURCE_DIR}/src/file_lists.cmake)
file(GLOB_RECURSE abseil_sources RELATIVE ${WHEEL_SOURCES} ${WHEEL_SOURCES}/abseil-cpp/absl/*.cc)
list(FILTER abseil_sources EXCLUDE REGEX
     "test|benchmark|mock|matchers|fuzz|_win|print_hash|/(flags|profiling/profile|profiling/hashtable|random)|/flags\\.cc")
list(TRANSFORM abseil_sources PREPEND ${WHEEL_SOURCES}/)

add_library(wheel_static STATIC ${abseil_sources} ${libprotobuf_srcs}
            ${protobuf_SOURCE_DIR}/third_party/utf8_range/utf8_range.c)
set_target_properties(wheel_static PROPERTIES CXX_STANDARD 20 CXX_SCAN_FOR_MODULES OFF
                      POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
# These headers must come before the environment's, which conda-forge has changed.
target_include_directories(wheel_static PUBLIC ${WHEEL_SOURCES}/abseil-cpp ${protobuf_SOURCE_DIR}/src
                           ${protobuf_SOURCE_DIR}/third_party/utf8_range)
target_compile_options(wheel_static PUBLIC -w)

foreach(name absl::cleanup absl::cord absl::flat_hash_map absl::flat_hash_set absl::function_ref
             absl::inlined_vector absl::int128 absl::node_hash_set absl::span absl::status
             absl::statusor absl::str_format absl::strings protobuf::libprotobuf)
  add_library(${name} INTERFACE IMPORTED)
  target_link_libraries(${name} INTERFACE wheel_static)
endforeach()
find_program(PROTOC protoc REQUIRED)
add_executable(protobuf::protoc IMPORTED)
set_target_properties(protobuf::protoc PROPERTIES IMPORTED_LOCATION ${PROTOC})
file(TOUCH ${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/absl-config.cmake
           ${CMAKE_FIND_PACKAGE_REDIRECTS_DIR}/protobuf-config.cmake)

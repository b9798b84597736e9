# The generated headers are visible to no target that includes LibTorch, whose wheels have shipped
# an older copy of the protobuf headers.
set(root ${PROJECT_BINARY_DIR}/include/proto)
set(folder ${root}/shardkeep/proto)
file(MAKE_DIRECTORY ${folder})

if(TARGET protobuf::protoc)
  set(has_protoc TRUE)
endif()
shardkeep_require(has_protoc protoc protobuf-compiler libprotobuf)

set(schemas index footer value control calls)
list(TRANSFORM schemas APPEND .proto OUTPUT_VARIABLE inputs)
list(TRANSFORM schemas PREPEND ${folder}/ OUTPUT_VARIABLE stems)
list(TRANSFORM stems APPEND .pb.cc OUTPUT_VARIABLE sources)
list(TRANSFORM stems APPEND .pb.h OUTPUT_VARIABLE headers)
# Nothing uses reflection, and a static link of the lite runtime leaves it out.
add_custom_command(
  OUTPUT ${sources} ${headers}
  COMMAND protobuf::protoc --cpp_out=lite:${folder} ${inputs}
  DEPENDS ${inputs}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

shardkeep_library(proto SOURCES ${sources} PUBLIC protobuf::libprotobuf)
target_include_directories(shardkeep_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${root}>)
target_compile_options(shardkeep_proto PRIVATE -w)
set_target_properties(shardkeep_proto PROPERTIES UNITY_BUILD OFF)

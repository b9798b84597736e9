Python3_add_library(shardkeep_python MODULE WITH_SOABI
  arguments.cc backend.cc bridge.cc calls.cc checkpointer.cc fsspec_store.cc lifting.cc lowering.cc
  object.cc ranks.cc reports.cc shardings.cc tensors.cc torch_group.cc torch_handles.cc)
set_target_properties(shardkeep_python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} CXX_VISIBILITY_PRESET hidden)
shardkeep_expose_headers(shardkeep_python)
target_include_directories(shardkeep_python SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})
target_link_libraries(shardkeep_python PRIVATE shardkeep_loads shardkeep_engine
                      $<TARGET_NAME_IF_EXISTS:shardkeep_cuda>)
if(SHARDKEEP_WITH_S3)
  target_compile_definitions(shardkeep_python PRIVATE SHARDKEEP_WITH_S3)
endif()
# The extension shares nothing with others, which may have other versions of its libraries: neither a
# symbol, nor pybind11's tables of types and exceptions.
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__core; local: *; };\n")
target_link_options(shardkeep_python PRIVATE
                    LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map)
target_compile_definitions(shardkeep_python PRIVATE PYBIND11_COMPILER_TYPE="_shardkeep")

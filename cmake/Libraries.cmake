# Makes the current folder's headers visible as "shardkeep/<folder>/..." to `target` and to what
# links it. Each folder has an include root of its own, so including a header of a folder that is
# not a dependency fails to compile.
function(shardkeep_expose_headers target)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  set(root ${PROJECT_BINARY_DIR}/include/${folder})
  file(MAKE_DIRECTORY ${root}/shardkeep)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${root}/shardkeep/${folder} SYMBOLIC)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
endfunction()

# Adds the installed static library shardkeep_<name>, exported as Shardkeep::<name>.
# HEADERS are the ones that users include.
function(shardkeep_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;HEADERS;PUBLIC;PRIVATE" ${ARGN})
  set(target shardkeep_${name})
  add_library(${target} STATIC ${ARG_SOURCES})
  add_library(Shardkeep::${name} ALIAS ${target})
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  install(TARGETS ${target} EXPORT ShardkeepTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  foreach(header IN LISTS ARG_HEADERS)
    cmake_path(GET header PARENT_PATH subfolder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep/${folder}/${subfolder})
  endforeach()
endfunction()

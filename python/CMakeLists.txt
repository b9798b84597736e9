# The package is assembled in <build>/python, from links to the sources and what is built.

# A build without isolation may have no pybind11 but the one inside torch.
set(hints ${PYTHON_FOLDERS})
list(TRANSFORM hints APPEND /pybind11/include OUTPUT_VARIABLE own)
list(TRANSFORM hints APPEND /torch/include)
find_path(PYBIND11_INCLUDE_DIR pybind11/pybind11.h HINTS ${own} ${hints})
shardkeep_require(PYBIND11_INCLUDE_DIR pybind11 pybind11-dev pybind11)

set(package ${PROJECT_BINARY_DIR}/python/shardkeep)
add_subdirectory(binding)

file(CONFIGURE OUTPUT ${package}/_build.py CONTENT "VERSION = \"${PROJECT_VERSION}\"\n")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep
     shardkeep/*.py shardkeep/*.pyi shardkeep/py.typed)
foreach(name IN LISTS sources)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep/${name} ${package}/${name} SYMBOLIC)
  if(SKBUILD)
    install(FILES shardkeep/${name} DESTINATION shardkeep/${folder} COMPONENT wheel)
  endif()
endforeach()

if(SKBUILD)
  install(FILES ${package}/_build.py DESTINATION shardkeep COMPONENT wheel)
  install(TARGETS shardkeep_python DESTINATION shardkeep COMPONENT wheel)
  install(TARGETS shardkeep_cli DESTINATION shardkeep/bin COMPONENT wheel)
  install(PROGRAMS command.py DESTINATION ${SKBUILD_SCRIPTS_DIR} RENAME shardkeep COMPONENT wheel)
endif()

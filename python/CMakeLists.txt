# The package is assembled in <build>/python, from links to the sources and what is built.

# torch's objects are cast with the pybind11 that it was built with, which it brings along.
find_path(PYBIND11_INCLUDE_DIR pybind11/pybind11.h HINTS ${PYTHON_TORCH_INCLUDE_HINTS})
shardkeep_require(PYBIND11_INCLUDE_DIR pybind11 pybind11-dev pybind11)
find_library(TORCH_PYTHON_LIBRARY torch_python HINTS ${PYTHON_TORCH_DIR}/lib NO_DEFAULT_PATH REQUIRED)

set(package ${PROJECT_BINARY_DIR}/python/shardkeep)
add_subdirectory(binding)

file(CONFIGURE OUTPUT ${package}/_build.py CONTENT
     "VERSION = \"${PROJECT_VERSION}\"\nTORCH_VERSION = \"${PYTHON_TORCH_VERSION}\"\n")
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
  install(TARGETS shardkeep_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT wheel)
endif()

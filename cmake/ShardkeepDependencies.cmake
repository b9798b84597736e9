# The libraries that Shardkeep links. Used by the build and by find_package(Shardkeep).

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)

# Recent releases ship a package that brings in Abseil; Debian's 3.21 needs CMake's own module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()

find_package(Torch REQUIRED)

if(SHARDKEEP_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
endif()

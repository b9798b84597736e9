# The libraries that Shardkeep links. Used by the build and by find_package(Shardkeep).

include(${CMAKE_CURRENT_LIST_DIR}/Require.cmake)

find_package(Threads REQUIRED)
find_package(absl CONFIG QUIET)
shardkeep_require(absl_FOUND Abseil libabsl-dev libabseil)

# Recent releases ship a package that brings in Abseil; Debian's 3.21 needs CMake's own module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE QUIET)
endif()
shardkeep_require(Protobuf_FOUND "Protocol Buffers" "libprotobuf-dev protobuf-compiler" libprotobuf)

find_package(ZLIB QUIET)
shardkeep_require(ZLIB_FOUND zlib zlib1g-dev zlib)

if(NOT TARGET torch)
  find_package(Torch REQUIRED)
endif()

if(SHARDKEEP_WITH_MPI)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  if(SHARDKEEP_WITH_MPI STREQUAL "AUTO" AND NOT MPI_FOUND)
    message(STATUS "Shardkeep is built without MPI, which was not found")
    set(SHARDKEEP_WITH_MPI OFF)
  else()
    shardkeep_require(MPI_FOUND "MPI, unless SHARDKEEP_WITH_MPI is OFF" libopenmpi-dev openmpi)
    set(SHARDKEEP_WITH_MPI ON)
  endif()
endif()

# NCCL 2.14 is the first with non-blocking communicators.
if(SHARDKEEP_WITH_CUDA)
  list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
  find_package(CUDAToolkit)
  find_package(NCCL 2.14)
  list(POP_BACK CMAKE_MODULE_PATH)
  if(CUDAToolkit_FOUND AND NCCL_FOUND)
    set(SHARDKEEP_WITH_CUDA ON)
  elseif(SHARDKEEP_WITH_CUDA STREQUAL "AUTO")
    message(STATUS "Shardkeep is built without CUDA, which needs the CUDA toolkit and NCCL")
    set(SHARDKEEP_WITH_CUDA OFF)
  else()
    message(FATAL_ERROR "SHARDKEEP_WITH_CUDA needs the CUDA toolkit and NCCL 2.14 or later")
  endif()
endif()

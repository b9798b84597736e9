# Finds the torch that Python imports.
#
# For a wheel it also defines the target `torch`. torch's own CMake package would insist on nvcc
# wherever torch supports CUDA, which is so of every torch that pip installs by default.

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
find_package(Python3 COMPONENTS Interpreter Development.Module)
shardkeep_require(Python3_Development.Module_FOUND "Python's headers" python3-dev python)

execute_process(
  COMMAND ${Python3_EXECUTABLE} -c "import sys, torch; print(torch.__path__[0], torch.__version__, \
int(bool(torch.version.cuda)), int(torch.compiled_with_cxx11_abi()), sys.prefix, sep=';', end='')"
  OUTPUT_VARIABLE facts ERROR_VARIABLE complaint RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Shardkeep is built against your own torch, which cannot be imported. "
                      "Install torch first, and give pip --no-build-isolation.\n${complaint}")
endif()
list(POP_FRONT facts PYTHON_TORCH_DIR PYTHON_TORCH_VERSION PYTHON_TORCH_HAS_CUDA new_abi prefix)
if(NOT new_abi)
  message(FATAL_ERROR "torch ${PYTHON_TORCH_VERSION} has the old C++ ABI. Install a newer torch.")
endif()
# Conda keeps the headers in the environment's folder.
set(PYTHON_TORCH_INCLUDE_HINTS ${PYTHON_TORCH_DIR}/include ${prefix}/include)

if(SKBUILD)
  find_path(TORCH_INCLUDE_DIR ATen/core/Tensor.h HINTS ${PYTHON_TORCH_INCLUDE_HINTS}
            NO_DEFAULT_PATH REQUIRED)
  add_library(torch INTERFACE IMPORTED)
  target_include_directories(torch INTERFACE ${TORCH_INCLUDE_DIR}
                             ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
  target_link_libraries(torch INTERFACE ${PYTHON_TORCH_DIR}/lib/libtorch_cpu.so
                        ${PYTHON_TORCH_DIR}/lib/libc10.so)
  set(TORCH_INSTALL_PREFIX ${PYTHON_TORCH_DIR})
  if(SHARDKEEP_WITH_CUDA STREQUAL "AUTO" AND NOT PYTHON_TORCH_HAS_CUDA)
    set(SHARDKEEP_WITH_CUDA OFF)
  endif()
endif()

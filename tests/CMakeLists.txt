find_package(Catch2 3 REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(Catch)

add_library(shardkeep_test_support STATIC support/checks.cc support/oracle.cc)
target_include_directories(shardkeep_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(shardkeep_test_support PUBLIC shardkeep_storage Catch2::Catch2)

add_library(shardkeep_test_states STATIC
            support/adapter_run.cc support/cluster.cc support/job.cc support/memory.cc
            support/random_state.cc support/run.cc support/tensors.cc)
target_link_libraries(shardkeep_test_states PUBLIC shardkeep_test_support Shardkeep::shardkeep)

# The tests of one folder: <folder>/<name>_test.cc for each of NAMES.
function(shardkeep_tests folder)
  cmake_parse_arguments(ARG "" "" "NAMES;LINK;PROPERTIES" ${ARGN})
  list(TRANSFORM ARG_NAMES REPLACE ".+" "${folder}/\\0_test.cc" OUTPUT_VARIABLE sources)
  cmake_path(GET folder FILENAME name)
  add_executable(shardkeep_${name}_tests ${sources})
  target_link_libraries(shardkeep_${name}_tests PRIVATE Catch2::Catch2WithMain ${ARG_LINK})
  catch_discover_tests(shardkeep_${name}_tests TEST_PREFIX "${name}: "
                       PROPERTIES TIMEOUT 600 ${ARG_PROPERTIES})
endfunction()

shardkeep_tests(base NAMES dynamic_library text LINK shardkeep_test_support)
shardkeep_tests(planner NAMES box plan reader_choice LINK shardkeep_test_support)
shardkeep_tests(storage NAMES native/format stores/bucket_mount stores/store
                LINK shardkeep_test_support shardkeep_proto)
shardkeep_tests(dcp NAMES comm/ranks comm/scale comm/tree exchange/exchange export/export
                          load/damage load/layout load/transfer
                          load/match/fine_tuning load/match/load_rules pipeline/buffer
                          run/checkpointer run/leak run/lineage run/resume run/retention
                          save/async save/commit save/incremental save/replica
                          tier/local_resume tier/local_save torch/adapters torch/libtorch_files
                LINK shardkeep_test_states)
# These tests replace LibTorch's CHECK by Catch2's, which must not have been included yet.
set_source_files_properties(dcp/torch/adapters_test.cc dcp/torch/libtorch_files_test.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# A program of its own, since it lowers its limit on open files for good. It runs alone, since its
# thousands of threads would starve any other test.
shardkeep_tests(dcp/comm NAMES connections LINK shardkeep_test_states PROPERTIES RUN_SERIAL TRUE)

shardkeep_tests(crash NAMES careless history power_cut sharing_history tier_history
                LINK shardkeep_test_states)
target_sources(shardkeep_crash_tests PRIVATE crash/disk.cc crash/trial.cc)
foreach(call fallocate fsync link mkdir open pwrite rename renameat2 rmdir symlink unlink)
  target_link_options(shardkeep_crash_tests PRIVATE LINKER:--wrap=${call})
endforeach()

# Every build compiles the targets. Only that of `./dev test fuzz` can link them.
add_library(shardkeep_fuzz_targets OBJECT fuzz/targets.cc)
target_link_libraries(shardkeep_fuzz_targets PUBLIC shardkeep_storage)
add_executable(shardkeep_fuzzer EXCLUDE_FROM_ALL)
target_link_libraries(shardkeep_fuzzer PRIVATE shardkeep_fuzz_targets -fsanitize=fuzzer)

foreach(mode exchange rank0)
  set(name "dcp: the rules of a load hold in ${mode} mode")
  add_test(NAME ${name} COMMAND shardkeep_dcp_tests --filenames-as-tags
           "[#adapters_test],[#commit_test],[#damage_test],[#fine_tuning_test],[#load_rules_test],[#replica_test]")
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT SHARDKEEP_TEST_MODE=${mode})
endforeach()

if(SHARDKEEP_WITH_CUDA)
  add_library(shardkeep_test_gpus STATIC support/gpu_memory.cc)
  target_link_libraries(shardkeep_test_gpus PUBLIC shardkeep_test_states)
  add_library(shardkeep_test_gpu_cases OBJECT dcp/cuda/gpu_test.cc)
  target_link_libraries(shardkeep_test_gpu_cases PUBLIC shardkeep_test_gpus)

  # One program has the real libraries. The other defines their functions itself.
  add_executable(shardkeep_gpu_tests dcp/cuda/generator_test.cc)
  target_link_libraries(shardkeep_gpu_tests PRIVATE shardkeep_test_gpu_cases Catch2::Catch2WithMain)
  catch_discover_tests(shardkeep_gpu_tests TEST_PREFIX "gpu: " PROPERTIES TIMEOUT 600)
  shardkeep_tests(dcp/cuda NAMES stand_in traffic LINK shardkeep_test_gpu_cases)
  target_sources(shardkeep_cuda_tests PRIVATE
                 dcp/cuda/stand_in_cuda.cc dcp/cuda/stand_in_driver.cc dcp/cuda/stand_in_nccl.cc)
  set_target_properties(shardkeep_cuda_tests PROPERTIES UNITY_BUILD OFF ENABLE_EXPORTS ON)
endif()

# The tests that run whole programs are in Python.
if(SHARDKEEP_WITH_MPI)
  add_executable(shardkeep_test_job programs/background.cc programs/job.cc programs/transfers.cc)
  target_link_libraries(shardkeep_test_job
                        PRIVATE shardkeep_test_states $<TARGET_NAME_IF_EXISTS:shardkeep_test_gpus>)

  set(programs background command_line format install mpi published_model runs safetensors trainer
               transfers)
  if(SHARDKEEP_WITH_CUDA)
    list(APPEND programs gpu without_cuda)
  endif()
  if(SHARDKEEP_BUILD_BENCHMARKS)
    list(APPEND programs planning)
  endif()
  foreach(name IN LISTS programs)
    string(REPLACE "programs: gpu" "gpu: programs" title "programs: ${name}")
    add_test(NAME ${title}
             COMMAND Python3::Interpreter -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/programs/test_${name}.py)
    set_tests_properties(${title} PROPERTIES TIMEOUT 1200
      ENVIRONMENT "SHARDKEEP_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1"
      SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in")
  endforeach()
endif()

# There is one test for each folder of Python tests, since a folder's files share their jobs and
# servers. The folders never run at once, which would take too much memory.
if(SHARDKEEP_BUILD_PYTHON)
  if(NOT SHARDKEEP_WITH_MPI)
    set(selection -m "not mpi")
  endif()
  foreach(name python s3 gpu)
    string(REPLACE "gpu" "gpu: python" title ${name})
    add_test(NAME ${title}
             COMMAND Python3::Interpreter -m pytest ${selection} ${CMAKE_CURRENT_SOURCE_DIR}/${name})
    set_tests_properties(${title} PROPERTIES TIMEOUT 1800 COST 100 RESOURCE_LOCK memory ENVIRONMENT
      "SHARDKEEP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python"
      SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in")
  endforeach()
endif()

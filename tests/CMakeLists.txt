find_package(Catch2 3 REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(Catch)

add_library(shardkeep_test_support STATIC support/checks.cc support/oracle.cc)
target_include_directories(shardkeep_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(shardkeep_test_support PUBLIC shardkeep_storage Catch2::Catch2)

add_library(shardkeep_test_states STATIC support/job.cc support/random_state.cc support/tensors.cc)
target_link_libraries(shardkeep_test_states PUBLIC shardkeep_test_support Shardkeep::shardkeep)

# The tests of one folder: <folder>/<name>_test.cc for each of NAMES.
function(shardkeep_tests folder)
  cmake_parse_arguments(ARG "" "" "NAMES;LINK" ${ARGN})
  list(TRANSFORM ARG_NAMES REPLACE ".+" "${folder}/\\0_test.cc" OUTPUT_VARIABLE sources)
  add_executable(shardkeep_${folder}_tests ${sources})
  target_link_libraries(shardkeep_${folder}_tests PRIVATE Catch2::Catch2WithMain ${ARG_LINK})
  catch_discover_tests(shardkeep_${folder}_tests TEST_PREFIX "${folder}: " PROPERTIES TIMEOUT 600)
endfunction()

shardkeep_tests(planner NAMES box plan text LINK shardkeep_test_support)
shardkeep_tests(storage NAMES format store LINK shardkeep_test_support shardkeep_proto)
shardkeep_tests(dcp NAMES adapters commit damage layout load_rules ranks replica
                LINK shardkeep_test_states)

# The tests that run whole programs are in Python.
if(SHARDKEEP_WITH_MPI)
  add_executable(shardkeep_test_job programs/job.cc)
  target_link_libraries(shardkeep_test_job PRIVATE shardkeep_test_states)

  foreach(name command_line format install mpi published_model safetensors trainer)
    add_test(NAME "programs: ${name}"
             COMMAND Python3::Interpreter -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/programs/test_${name}.py)
    set_tests_properties("programs: ${name}" PROPERTIES TIMEOUT 1200
      ENVIRONMENT "SHARDKEEP_BUILD=${PROJECT_BINARY_DIR};PYTHONDONTWRITEBYTECODE=1"
      SKIP_REGULAR_EXPRESSION "= [0-9]+ skipped in")
  endforeach()
endif()

# The engine knows nothing of LibTorch, so that it compiles quickly and the command need not load it.
shardkeep_library(engine
  SOURCES comm/channel.cc comm/communicator.cc comm/interrupt.cc comm/operation.cc comm/payload.cc
          comm/sockets/handshake.cc comm/sockets/socket_communicator.cc comm/sockets/sockets.cc
          comm/sockets/store_rendezvous.cc
          comm/threads/thread_communicator.cc comm/threads/thread_transport.cc
          exchange/exchange.cc exchange/file_supply.cc exchange/read_ahead.cc exchange/schedule.cc
          exchange/transport_choice.cc exchange/transport_driver.cc exchange/waves.cc
          export/convert.cc export/export.cc export/exporter.cc export/model_part.cc
          export/published_names.cc export/selection.cc
          load/load_mode.cc load/loader.cc
          load/match/key_rules.cc load/match/load_plan.cc load/match/match_report.cc
          load/match/matcher.cc load/match/saved_keys.cc load/match/saved_subtree.cc
          load/match/saved_view.cc load/match/spare_keys.cc
          load/source/leaf_ref.cc load/source/live_state.cc load/source/load_source.cc
          load/source/open_checkpoints.cc load/source/tensor_comparison.cc
          pipeline/buffer.cc pipeline/copier.cc pipeline/float_caster.cc pipeline/gpu_batch.cc
          pipeline/in_flight.cc pipeline/kernel_trial.cc pipeline/read_plan.cc pipeline/reader.cc
          pipeline/record_hashes.cc pipeline/region.cc pipeline/region_hasher.cc
          pipeline/workers.cc pipeline/writer.cc
          save/commit_rounds.cc save/deferred_copy.cc save/device_snapshot.cc save/increment.cc
          save/pending_save.cc save/save.cc save/save_async.cc save/save_history.cc save/save_plan.cc
          save/shared_file.cc save/snapshot_memory.cc save/staging.cc
          state/captured_state.cc state/fingerprints.cc state/flat_state.cc state/state.cc
          state/value_codec.cc
          tools/copy.cc tools/copy_plan.cc tools/diff.cc tools/file_check.cc tools/file_copy.cc
          tools/inspection.cc tools/numbers.cc tools/stats.cc tools/tensor_pairs.cc tools/verify.cc
  HEADERS array.h async.h checkpoint.h checkpointer.h communicator.h dtensor.h export.h options.h
          state.h stateful.h tools.h transfer.h transport.h
  PUBLIC shardkeep_storage
  PRIVATE shardkeep_proto absl::cleanup)
shardkeep_expose_headers(shardkeep_engine)
# Ranks compare the version and a hash of the messages' schemas, and refuse a rank that differs.
file(STRINGS ../proto/control.proto control REGEX "^ *[a-zA-Z]")
file(STRINGS ../proto/calls.proto calls REGEX "^ *[a-zA-Z]")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../proto/control.proto ../proto/calls.proto)
string(SHA1 hash "${control}${calls}")
string(SUBSTRING ${hash} 0 8 hash)
set_source_files_properties(comm/channel.cc PROPERTIES
  COMPILE_DEFINITIONS SHARDKEEP_RELEASE="${PROJECT_VERSION}+${hash}")
# So that their loops are vectorised.
set_source_files_properties(pipeline/float_caster.cc tools/numbers.cc
                            PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math;-fopenmp-simd")

if(SHARDKEEP_WITH_MPI)
  target_sources(shardkeep_engine PRIVATE comm/mpi/mpi_communicator.cc comm/mpi/mpi_transport.cc)
  target_compile_definitions(shardkeep_engine PUBLIC SHARDKEEP_WITH_MPI)
  set(is_open_mpi "")
  if(MPI_mpi_LIBRARY MATCHES "\\.so" AND EXISTS ${MPI_CXX_HEADER_DIR}/mpi.h)
    file(STRINGS ${MPI_CXX_HEADER_DIR}/mpi.h is_open_mpi REGEX "^#define OPEN_MPI ")
  endif()
  if(is_open_mpi)
    # comm/mpi_library.h opens Open MPI at run time, and looks first where the build found it.
    cmake_path(GET MPI_mpi_LIBRARY PARENT_PATH folder)
    target_include_directories(shardkeep_engine SYSTEM PUBLIC $<BUILD_INTERFACE:${MPI_CXX_HEADER_DIR}>)
    target_compile_definitions(shardkeep_engine PUBLIC OMPI_SKIP_MPICXX)
    target_link_options(shardkeep_engine INTERFACE $<BUILD_INTERFACE:LINKER:-rpath,${folder}>)
  else()
    target_compile_definitions(shardkeep_engine PUBLIC SHARDKEEP_LINKS_MPI)
    target_link_libraries(shardkeep_engine PUBLIC MPI::MPI_CXX)
  endif()
  install(FILES comm/mpi.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep/dcp/comm)
endif()

# The calls that make tensors. Whoever links them defines MakeBackend, as dcp/torch does.
add_library(shardkeep_loads OBJECT
  load/load.cc load/transfer.cc
  run/added_parts.cc run/checkpointer.cc run/foreign_resume.cc run/resume.cc run/resume_search.cc
  run/run_exports.cc run/run_log.cc run/save_trigger.cc run/signals.cc
  tier/folder_lock.cc tier/local_checkpoint.cc tier/local_file.cc tier/local_save.cc
  tier/local_tier.cc tier/mirror.cc tier/node_storage.cc tier/nodes.cc tier/promoter.cc tier/promotion.cc)
target_link_libraries(shardkeep_loads PRIVATE shardkeep_engine shardkeep_proto absl::cleanup)

# cuda/libraries.h opens CUDA and NCCL at run time, so this library needs only their headers.
if(SHARDKEEP_WITH_CUDA)
  shardkeep_library(cuda
    SOURCES cuda/cuda_device.cc cuda/cuda_workbench.cc cuda/nccl_transport.cc
    HEADERS cuda/nccl.h
    PUBLIC shardkeep_engine
    PRIVATE absl::cleanup)
  target_include_directories(shardkeep_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_compile_definitions(shardkeep_cuda PUBLIC SHARDKEEP_WITH_CUDA)
  file(READ cuda/kernels.ptx ptx)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda/kernels.ptx)
  file(CONFIGURE OUTPUT generated/kernels_ptx.h @ONLY
       CONTENT "inline constexpr char kKernelsPtx[] = R\"ptx(@ptx@)ptx\";\n")
  target_include_directories(shardkeep_cuda SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
endif()

if(NOT SHARDKEEP_BUILD_LIBRARY)
  return()
endif()

shardkeep_library(shardkeep
  SOURCES torch/gpu.cc torch/lbfgs_state.cc torch/module.cc torch/new_tensors.cc torch/optimizer.cc
          torch/optimizer_state.cc torch/rng_state.cc torch/scheduler.cc torch/tensor.cc
  HEADERS torch/adapters.h
  PUBLIC shardkeep_engine torch)
target_sources(shardkeep_shardkeep PRIVATE $<TARGET_OBJECTS:shardkeep_loads>)
# The one source that differs without CUDA. Builds of both kinds share the rest through ccache.
set_source_files_properties(torch/gpu.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# A C++ trainer calls these libraries itself, and gets them from this target.
if(SHARDKEEP_WITH_MPI)
  target_link_libraries(shardkeep_shardkeep PUBLIC MPI::MPI_CXX)
endif()
if(SHARDKEEP_WITH_CUDA)
  target_link_libraries(shardkeep_shardkeep PUBLIC shardkeep_cuda CUDA::cudart NCCL::NCCL)
endif()

set_target_properties(shardkeep_shardkeep PROPERTIES OUTPUT_NAME shardkeep)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep.h
     ${PROJECT_BINARY_DIR}/include/dcp/shardkeep/shardkeep.h SYMBOLIC)
install(FILES shardkeep.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep)

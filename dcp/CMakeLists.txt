# The engine knows nothing of LibTorch, so that it compiles quickly and the command need not load it.
shardkeep_library(engine
  SOURCES state.cc
          comm/bulletin.cc comm/channel.cc comm/communicator.cc comm/handshake.cc comm/interrupt.cc
          comm/operation.cc comm/socket_communicator.cc comm/sockets.cc comm/thread_transport.cc
          comm/threads.cc
          engine/binder.cc engine/compare.cc engine/deferral.cc engine/diff.cc
          engine/findings.cc engine/flat_state.cc engine/key_rules.cc engine/live_state.cc
          engine/load.cc engine/load_mode.cc engine/load_plan.cc engine/loader.cc engine/origin.cc
          engine/pending_save.cc engine/publication.cc engine/reading.cc engine/save.cc
          engine/save_async.cc engine/save_plan.cc engine/saved_keys.cc engine/saved_view.cc
          engine/scope.cc engine/snapshot.cc engine/spare_keys.cc engine/staging.cc engine/stored.cc engine/transfer.cc
          engine/value_codec.cc engine/verify.cc
          exchange/courier.cc exchange/exchange.cc exchange/file_supply.cc exchange/schedule.cc
          exchange/shelf.cc exchange/transport_choice.cc
          export/convert.cc export/export.cc export/exporter.cc export/model_part.cc
          export/published_names.cc export/selection.cc
          pipeline/buffer.cc pipeline/copier.cc pipeline/float_caster.cc pipeline/read_plan.cc
          pipeline/reader.cc pipeline/region.cc pipeline/workers.cc pipeline/writer.cc
          run/checkpointer.cc run/journal.cc run/resume.cc run/search.cc run/signals.cc
          run/takeover.cc run/trigger.cc
  HEADERS array.h async.h checkpoint.h checkpointer.h dtensor.h export.h options.h state.h stateful.h
          tools.h transfer.h comm/communicator.h comm/transport.h
  PUBLIC shardkeep_storage Threads::Threads
  PRIVATE shardkeep_proto absl::cleanup absl::cord)
shardkeep_expose_headers(shardkeep_engine)
# So that its loops are vectorised.
set_source_files_properties(pipeline/float_caster.cc PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

if(SHARDKEEP_WITH_MPI)
  target_sources(shardkeep_engine PRIVATE comm/mpi.cc comm/mpi_transport.cc)
  target_compile_definitions(shardkeep_engine PUBLIC SHARDKEEP_WITH_MPI)
  target_link_libraries(shardkeep_engine PUBLIC MPI::MPI_CXX)
  install(FILES comm/mpi.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep/dcp/comm)
endif()

shardkeep_library(shardkeep
  SOURCES torch/gpu.cc torch/lbfgs_state.cc torch/module.cc torch/new_tensors.cc
          torch/optimizer.cc torch/optimizer_state.cc torch/rng_state.cc torch/scheduler.cc torch/tensor.cc
  HEADERS torch/adapters.h
  PUBLIC shardkeep_engine torch)
# The one source that differs without CUDA. Builds of both kinds share the rest through ccache.
set_source_files_properties(torch/gpu.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# A library of its own, so that the command need not load NCCL.
if(SHARDKEEP_WITH_CUDA)
  shardkeep_library(cuda
    SOURCES cuda/cuda_device.cc cuda/nccl_transport.cc
    HEADERS cuda/nccl.h
    PUBLIC shardkeep_engine CUDA::cudart NCCL::NCCL
    PRIVATE absl::cleanup)
  target_compile_definitions(shardkeep_cuda PUBLIC SHARDKEEP_WITH_CUDA)
  target_link_libraries(shardkeep_shardkeep PUBLIC shardkeep_cuda)
endif()

set_target_properties(shardkeep_shardkeep PROPERTIES OUTPUT_NAME shardkeep)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep.h
     ${PROJECT_BINARY_DIR}/include/dcp/shardkeep/shardkeep.h SYMBOLIC)
install(FILES shardkeep.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/shardkeep)

if(NOT SHARDKEEP_WITH_MPI)
  message(FATAL_ERROR "The benchmarks need SHARDKEEP_WITH_MPI")
endif()

add_executable(shardkeep_bench_plan exchange_plan.cc plan.cc simulated_job.cc simulation.cc)
target_link_libraries(shardkeep_bench_plan PRIVATE shardkeep_loads shardkeep_engine shardkeep_proto)

add_executable(shardkeep_bench_worker bare_transport.cc raw_device.cc slow_store.cc stall_probe.cc
                                      tier_probe.cc worker.cc)
target_link_options(shardkeep_bench_worker PRIVATE LINKER:--wrap=pread LINKER:--wrap=pwrite)
target_link_libraries(shardkeep_bench_worker PRIVATE Shardkeep::shardkeep)

add_custom_target(shardkeep_benchmarks DEPENDS shardkeep_bench_plan shardkeep_bench_worker)

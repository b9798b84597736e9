find_package(CLI11 2 QUIET)
shardkeep_require(CLI11_FOUND "CLI11 2" libcli11-dev cli11)
find_package(nlohmann_json 3 REQUIRED)

add_executable(shardkeep_cli commands.cc json_output.cc listing.cc main.cc progress_bar.cc
                             run_commands.cc shard_map.cc)
set_target_properties(shardkeep_cli PROPERTIES OUTPUT_NAME shardkeep)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardkeep_cli PRIVATE shardkeep_engine CLI11::CLI11 nlohmann_json::nlohmann_json)
shardkeep_expose_headers(shardkeep_cli)
install(TARGETS shardkeep_cli)

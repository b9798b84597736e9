# Installs what find_package(Shardkeep) reads.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Shardkeep)

configure_file(cmake/ShardkeepConfig.cmake.in ShardkeepConfig.cmake @ONLY)
write_basic_package_version_file(ShardkeepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT ShardkeepTargets NAMESPACE Shardkeep:: DESTINATION ${package_folder})
install(
  FILES cmake/FindNCCL.cmake cmake/Require.cmake cmake/ShardkeepDependencies.cmake
        ${PROJECT_BINARY_DIR}/ShardkeepConfig.cmake
        ${PROJECT_BINARY_DIR}/ShardkeepConfigVersion.cmake
  DESTINATION ${package_folder})

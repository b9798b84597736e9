add_executable(shardkeep_train train.cc)
target_link_libraries(shardkeep_train PRIVATE Shardkeep::shardkeep)

# Links the engine into one shared library, which the wheel's command and all its extension modules
# use, so that the wheel has that code once. build.py has CMake include this file after project(), and
# later renames the library's symbols.

function(wheel_share_engine)
  set(parts base proto planner storage engine cuda)
  list(TRANSFORM parts PREPEND shardkeep_)
  list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
  add_library(wheel_engine SHARED ${objects})
  set_target_properties(wheel_engine PROPERTIES OUTPUT_NAME shardkeep_engine LINKER_LANGUAGE CXX)
  target_link_libraries(wheel_engine PRIVATE ${parts})
  target_link_options(wheel_engine PRIVATE LINKER:-z,defs,-Bsymbolic-functions)
  install(TARGETS wheel_engine DESTINATION shardkeep COMPONENT wheel)

  # The static libraries stay after the shared one, and supply only what that one lacks.
  foreach(user shardkeep_python shardkeep_cli)
    get_target_property(libraries ${user} LINK_LIBRARIES)
    set_property(TARGET ${user} PROPERTY LINK_LIBRARIES wheel_engine ${libraries})
  endforeach()
  set_target_properties(shardkeep_python PROPERTIES INSTALL_RPATH $ORIGIN)
  set_target_properties(shardkeep_cli PROPERTIES INSTALL_RPATH $ORIGIN/..)
endfunction()
cmake_language(DEFER CALL wheel_share_engine)

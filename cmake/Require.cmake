# Stops, and says what to install, unless the variable `found` is true.
function(shardkeep_require found what debian conda)
  if(NOT ${found})
    message(FATAL_ERROR "Shardkeep needs ${what}.\n"
                        "  Debian or Ubuntu: apt install ${debian}\n"
                        "  Conda: conda install -c conda-forge ${conda}")
  endif()
endfunction()

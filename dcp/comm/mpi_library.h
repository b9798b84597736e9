// How Shardkeep's own code calls MPI: SK_MPI(MPI_Isend)(...). The MPI communicator, the `shardkeep`
// command and the Python binding include this header in place of <mpi.h>.
//
// A shared Open MPI is opened when it is first needed, since its versions 3 to 5 have one ABI. Any
// other MPI, a static one, or one that the compiler brings along, is linked in the usual way.
#pragma once

#include <mpi.h>

#include "shardkeep/base/dynamic_library.h"

namespace shardkeep {

#ifndef SHARDKEEP_LINKS_MPI

inline DynamicLibrary& MpiLibrary() {
  static auto& library =
      *new DynamicLibrary("Open MPI 3, 4 or 5", {"libmpi.so.40"}, "ompi_mpi_comm_world");
  return library;
}
inline bool MpiIsLoaded() { return MpiLibrary().IsLoaded(); }
inline absl::Status OpenMpiLibrary() { return MpiLibrary().Open(); }

#define SK_MPI(name) SK_ADDRESS_IN(::shardkeep::MpiLibrary(), name)
// Handles such as MPI_COMM_WORLD are the addresses of the library's variables.
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, variable) reinterpret_cast<type>(SK_MPI(variable))

#else

inline bool MpiIsLoaded() { return true; }
inline absl::Status OpenMpiLibrary() { return absl::OkStatus(); }

#define SK_MPI(name) name

#endif

// Returns whether the process has initialised MPI. Loads nothing.
inline bool MpiIsInitialised() {
  int initialised = 0;
  if (MpiIsLoaded()) SK_MPI(MPI_Initialized)(&initialised);
  return initialised != 0;
}

}  // namespace shardkeep

// Defines the Communicator class of shardkeep._core, and the functions that make one for a single
// process, a torch.distributed group or MPI. shardkeep._ranks calls them.
#include <unistd.h>

#include <cstdlib>

#include "shardkeep/binding/torch_group.h"

#ifdef SHARDKEEP_WITH_MPI
#include "shardkeep/dcp/comm/mpi.h"
#include "shardkeep/dcp/comm/mpi_library.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/save/pending_save.h"
#endif

namespace shardkeep::python {
namespace {

#ifdef SHARDKEEP_WITH_MPI

void InitialiseMpi() {
  int provided = 0;
  SK_MPI(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided);
  static const pid_t process = ::getpid();
  // MPI_Finalize waits for every rank. A rank that has failed skips it, so that mpirun ends the
  // job.
  const auto finalise = [](int status, void* /*nothing*/) {
    int finalised = 0;
    SK_MPI(MPI_Finalized)(&finalised);
    if (status == 0 && finalised == 0 && process == ::getpid()) SK_MPI(MPI_Finalize)();
  };
  ::on_exit(finalise, nullptr);
}

// A save may need the GIL, which the caller of MPI_Finalize may hold.
std::shared_ptr<Communicator> AwaitingWithoutGil(std::shared_ptr<Communicator> comm) {
  comm->session().await_saves = [] {
    const bool has_gil = Py_IsInitialized() != 0 && PyGILState_Check() != 0;
    PyThreadState* const thread = has_gil ? PyEval_SaveThread() : nullptr;
    PendingSave::AwaitAll();
    if (has_gil) PyEval_RestoreThread(thread);
  };
  return comm;
}

void DefineMpi(py::module_& module) {
  module.attr("HAS_MPI") = true;
  module.def("mpi_is_initialised", MpiIsInitialised);
  module.def("mpi_world", [] {
    Check(OpenMpiLibrary());
    return AwaitingWithoutGil(Check(Released([] {
      if (!MpiIsInitialised()) InitialiseMpi();
      return MpiCommunicator(MPI_COMM_WORLD);
    })));
  });
  module.def("mpi_communicator", [](MPI_Fint handle) {
    return AwaitingWithoutGil(Check(MpiCommunicator(SK_MPI(MPI_Comm_f2c)(handle))));
  });
}

#else

void DefineMpi(py::module_& module) { module.attr("HAS_MPI") = false; }

#endif

}  // namespace

void DefineRanks(py::module_& module) {
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("size", &Communicator::size);
  module.def("alone", Communicator::Single);
  module.def("launched_ranks", LaunchedRanks);
  module.def("torch_communicator", TorchCommunicator);
  DefineMpi(module);
}

}  // namespace shardkeep::python

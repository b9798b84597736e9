// The entry points of the kernels of dcp/pipeline/kernels.h. `./dev kernels` compiles this file to
// kernels.ptx, which the library carries and the GPU's driver compiles, so that no build needs a
// CUDA compiler.
//
// Each row of the grid does one job of the table.
#include "../pipeline/kernels.h"

namespace {

using namespace shardkeep::kernels;

template <typename Job>
void DoOwnPart(const Table<Job>& table) {
  const int64_t in_block = __nvvm_read_ptx_sreg_ntid_x();
  Do(table.jobs[__nvvm_read_ptx_sreg_ctaid_y()],
     __nvvm_read_ptx_sreg_ctaid_x() * in_block + __nvvm_read_ptx_sreg_tid_x(),
     __nvvm_read_ptx_sreg_nctaid_x() * in_block);
}

}  // namespace

#define SK_KERNEL extern "C" __attribute__((device_kernel)) void

SK_KERNEL shardkeep_copy(const Table<Run> table) { DoOwnPart(table); }
SK_KERNEL shardkeep_convert(const Table<Conversion> table) { DoOwnPart(table); }
SK_KERNEL shardkeep_hash(const Table<HashRun> table) { DoOwnPart(table); }

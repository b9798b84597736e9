// Tests that a long run leaks no memory, threads or file descriptors from one save to the next.
#include "shardkeep/base/status.h"
#include "support/run.h"
#include "support/usage.h"

namespace shardkeep::testing {
namespace {

TEST_CASE("a thousand saves leak no memory, threads or descriptors") {
  const TempFolder folder;
  RunJob job(2, folder / "run", {.retention = {.keep_last = 2}, .quiet = true});
  const auto after = [&](int64_t first, int64_t stop) {
    for (int64_t step = first; step < stop; ++step) {
      RequireOk(job.Save(step));
      if (step % 10 == 0) REQUIRE(Ok(job.Resume()).step == step);
    }
    return Usage();
  };
  const Usage before = after(0, 100);
  const Usage now = after(100, 1100);
  // Leaking the allocator's smallest block once in each save on each rank would exceed this limit.
  CHECK(now.heap - before.heap < 1000 * 2 * 32);
  CHECK(now.descriptors == before.descriptors);
  // A thread that has been joined may still be listed, and some stacks are kept for reuse.
  CHECK(now.threads <= before.threads + 8);
  CHECK(now.mappings <= before.mappings + 200);
}

}  // namespace
}  // namespace shardkeep::testing

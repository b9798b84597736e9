// Tests that RngState saves and restores the CUDA generator. The test needs a LibTorch for CUDA, so
// it cannot run on the stand-in (stand_in.h).
#include <ATen/Context.h>
#include <ATen/ops/rand.h>

// LibTorch defines a CHECK macro too, and the tests need Catch2's.
#undef CHECK

#include "support/job.h"

namespace shardkeep::testing {
namespace {

TEST_CASE("the GPU's generator repeats its draw") {
  if (!at::hasCUDA()) SKIP("there is no GPU, or LibTorch is for the CPU");
  const auto draw = [] { return at::rand({4}, at::kCUDA).cpu(); };
  const TempFolder root;
  const at::Tensor first = draw();
  State state = Map{{"rng", RngState()}};
  RequireOk(Save(state, root / "c").status());
  const at::Tensor second = draw();
  REQUIRE_FALSE(second.equal(first));
  RequireOk(Load(state, root / "c").status());
  CHECK(draw().equal(second));
}

}  // namespace
}  // namespace shardkeep::testing

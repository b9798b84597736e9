// The CUDA generator in RngState. It needs a LibTorch for CUDA, so the stand-in cannot run it.
#include <ATen/Context.h>
#include <ATen/ops/rand.h>

// LibTorch has a macro of this name too.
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

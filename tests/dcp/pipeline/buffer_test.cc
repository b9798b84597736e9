// Tests where pinned buffers are placed.
#include "shardkeep/dcp/pipeline/buffer.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <catch2/generators/catch_generators.hpp>

#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/dcp/transport.h"
#include "support/checks.h"

namespace shardkeep::testing {
namespace {

// A GPU that can only pin memory.
struct GpuOnNode final : Device {
  explicit GpuOnNode(int of) : node(of) {}

  int numa_node() const override { return node; }
  absl::Status Pin(std::span<std::byte> /*memory*/) override { return absl::OkStatus(); }
  absl::Status Unpin(std::byte* /*memory*/) override { return absl::OkStatus(); }
  void DropWorkbench() override {}

  const std::string& identity() const override { throw std::logic_error("unused"); }
  absl::Status Follow(void* /*stream*/) override { return unused; }
  absl::Status Lead(void* /*stream*/) override { return unused; }
  std::shared_ptr<Workbench> workbench() override { return nullptr; }
  absl::StatusOr<std::string> Invite() override { return unused; }
  std::unique_ptr<Transport> Connect(const std::string& /*id*/, int /*rank*/,
                                     int /*size*/) override {
    return nullptr;
  }
  absl::Status Enqueue(const RowCopy& /*copy*/) override { return unused; }
  absl::Status Finish() override { return unused; }
  absl::StatusOr<std::byte*> Allocate(int64_t /*size*/) override { return unused; }
  absl::Status Free(std::byte* /*memory*/) override { return unused; }

  int node;
  absl::Status unused = absl::InternalError("unused");
};

TEST_CASE("a pinned buffer asks for its GPU's NUMA node, if that is known") {
  // A Device lives as long as the process.
  static GpuOnNode gpus[] = {GpuOnNode(-1), GpuOnNode(0)};
  GpuOnNode& gpu = gpus[GENERATE(0, 1)];
  const Buffer buffer = Ok(Buffer::For(&gpu));
  int policy = -1;
  if (::syscall(SYS_get_mempolicy, &policy, nullptr, 0, buffer.data(), MPOL_F_ADDR) != 0) {
    SKIP("this machine has no NUMA, or hides it");
  }
  CHECK(policy == (gpu.node == 0 ? MPOL_PREFERRED : MPOL_DEFAULT));
}

}  // namespace
}  // namespace shardkeep::testing

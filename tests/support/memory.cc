#include "support/memory.h"

#include <algorithm>

#include "support/tensors.h"

namespace shardkeep::testing {
namespace {

class HostMemory final : public Memory {
 public:
  State::Tensor Zeros(int64_t count, DType dtype) override {
    return testing::Zeros({count}, dtype);
  }
  void Write(std::byte* to, std::span<const std::byte> bytes) override {
    std::ranges::copy(bytes, to);
  }
  std::vector<std::byte> Read(const std::byte* from, int64_t size) override {
    return {from, from + size};
  }
};

}  // namespace

Memory& Memory::Host() {
  static HostMemory host;
  return host;
}

}  // namespace shardkeep::testing

#include "simulated_job.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/dtensor.h"

namespace shardkeep::bench {
namespace {

constexpr int kExperts = 256;

class OneElement final : public Array {
 public:
  explicit OneElement(Dims shape) : shape_(std::move(shape)) {}
  absl::StatusOr<View> Open(Access /*access*/) const override {
    return View{reinterpret_cast<std::byte*>(&element_), DType::kFloat32, shape_,
                RowMajorStrides(shape_), this};
  }
  void MarkChanged() const override {}

 private:
  Dims shape_;
  mutable float element_ = 0;
};

class Refusing final : public Backend {
 public:
  State::Tensor Allocate(DType /*dtype*/, const Dims& /*shape*/) const override {
    throw std::logic_error("a simulated load has a tensor for every key");
  }
  bool Cast(const std::byte* /*from*/, DType /*from_type*/, std::byte* /*to*/, DType /*to_type*/,
            int64_t /*count*/) const override {
    throw std::logic_error("a simulated load casts nothing");
  }
};

Mesh Around(int rank, Dims shape) {
  std::vector<int> ranks(Volume(shape));
  std::iota(ranks.begin(), ranks.end(), rank - rank % static_cast<int>(ranks.size()));
  return Mesh(std::move(shape), std::move(ranks));
}

// Builds the state of one rank of a simulated job.
class Holdings {
 public:
  Holdings(const SimulatedJob& job, int rank, int stages)
      : job_(job),
        rank_(rank),
        stages_(stages),
        in_stage_(job.ranks / stages),
        tensor_(std::gcd(in_stage_, job.tensor_parallel)),
        grid_(Around(rank, {in_stage_ / tensor_, tensor_})) {}

  // Adds the tensors of "fsdp" or "fsdp-tp". With tensor parallelism, column-wise and row-wise
  // layers alternate.
  void Uniform() {
    const Mesh line = Mesh::Line(job_.ranks);
    for (int t = 0; t < job_.tensors; ++t) {
      Put("model", NameOf(t),
          job_.layout == "fsdp" ? Sharding::OnMesh(job_.shape, line, {Shard(0)})
          : t % 2 == 0          ? Columnwise(job_.shape)
                                : Rowwise(job_.shape));
    }
  }

  // Adds the tensors of "zero": one flat buffer of all tensors, cut into equal parts. A rank's
  // state has only the tensors that its part overlaps.
  void Zero() {
    const int64_t size = Volume(job_.shape);
    const Range mine = Chunk(size * job_.tensors, job_.ranks, rank_);
    for (int64_t at = mine.start; at < mine.stop;) {
      const int64_t count = std::min(mine.stop - at, size - at % size);
      state_["model"][NameOf(at / size)] =
          DTensor(Placeholder({count}), Sharding::Flat(job_.shape, at % size));
      at += count;
    }
  }

  // Adds the tensors of "405b", which have the sizes of Llama 3.1 405B.
  void Dense() {
    constexpr int kLayers = 126;
    constexpr int64_t kWidth = 16384;
    Ends(128256, kWidth);
    for (int layer = 0; layer < kLayers; ++layer) {
      if (!Owns(layer, kLayers)) continue;
      const std::string name = absl::StrCat("layers.", layer, ".");
      Attention(name, kWidth, kWidth, 1024);
      FeedForward(name + "feed_forward.", kWidth, 53248);
    }
  }

  // Adds the tensors of "moe", which have the sizes of DeepSeek-V3, with plain attention. Each
  // expert has keys of its own.
  void Mixture() {
    constexpr int kLayers = 61;
    constexpr int kDenseLayers = 3;
    constexpr int64_t kWidth = 7168;
    constexpr int64_t kHidden = 2048;
    const Mesh group = Around(rank_, {job_.GroupSize()});
    const Range experts =
        Chunk(kExperts, in_stage_ / group.size(), rank_ % in_stage_ / group.size());
    Ends(129280, kWidth);
    for (int layer = 0; layer < kLayers; ++layer) {
      if (!Owns(layer, kLayers)) continue;
      const std::string name = absl::StrCat("layers.", layer, ".");
      Attention(name, kWidth, 12288, 1024);
      FeedForward(name + "shared.", kWidth, layer < kDenseLayers ? 18432 : kHidden);
      if (layer < kDenseLayers) continue;
      Parameter(name + "router", ByRows({kExperts, kWidth}));
      for (int64_t e = experts.start; e < experts.stop; ++e) {
        for (const std::string part : {"gate", "up", "down"}) {
          const Dims shape = part == "down" ? Dims{kWidth, kHidden} : Dims{kHidden, kWidth};
          Parameter(absl::StrCat(name, "experts.", e, ".", part),
                    Sharding::OnMesh(shape, group, {Shard(0)}));
        }
      }
    }
  }

  absl::StatusOr<State> Take() {
    SK_RETURN_IF_ERROR(status_);
    return std::move(state_);
  }

 private:
  static std::string NameOf(int64_t t) {
    return absl::StrCat("layers.", t / 8, ".block.weight_", t % 8);
  }

  bool Owns(int layer, int layers) const { return layer * stages_ / layers == rank_ / in_stage_; }

  Sharding Columnwise(const Dims& shape) const {
    return Sharding::OnMesh(shape, grid_, {StridedShard(0, tensor_), Shard(0)});
  }
  Sharding Rowwise(const Dims& shape) const {
    return Sharding::OnMesh(shape, grid_, {Shard(0), Shard(1)});
  }
  Sharding ByRows(const Dims& shape) const {
    return Sharding::OnMesh(shape, grid_, {Shard(0), Replicate()});
  }

  void Put(const std::string& part, const std::string& name, const Sharding& sharding) {
    const absl::StatusOr<Dims> local = sharding.LocalShape(rank_);
    status_.Update(local.status());
    if (local.ok()) state_[part][name] = DTensor(Placeholder(*local), sharding);
  }

  void Parameter(const std::string& name, const Sharding& sharding) {
    for (const char* part : {"model", "exp_avg", "exp_avg_sq"})
      Put(part, name + ".weight", sharding);
  }

  void Ends(int64_t vocabulary, int64_t width) {
    if (rank_ < in_stage_) Parameter("embedding", Columnwise({vocabulary, width}));
    if (rank_ < job_.ranks - in_stage_) return;
    Parameter("norm", ByRows({width}));
    Parameter("output", Columnwise({vocabulary, width}));
  }

  void Attention(const std::string& name, int64_t width, int64_t queries, int64_t keys) {
    Parameter(name + "attention_norm", ByRows({width}));
    Parameter(name + "attention.q", Columnwise({queries, width}));
    Parameter(name + "attention.k", Columnwise({keys, width}));
    Parameter(name + "attention.v", Columnwise({keys, width}));
    Parameter(name + "attention.o", Rowwise({width, queries}));
  }

  void FeedForward(const std::string& name, int64_t width, int64_t hidden) {
    Parameter(name + "norm", ByRows({width}));
    Parameter(name + "gate", Columnwise({hidden, width}));
    Parameter(name + "up", Columnwise({hidden, width}));
    Parameter(name + "down", Rowwise({width, hidden}));
  }

  const SimulatedJob& job_;
  int rank_;
  int stages_;
  int in_stage_;
  int tensor_;
  Mesh grid_;
  State state_ = Map();
  absl::Status status_;
};

int StagesOf(const SimulatedJob& job) {
  return job.layout == "405b" || job.layout == "moe" ? std::gcd(job.ranks, job.stages) : 1;
}

}  // namespace

SimulatedJob SimulatedJob::Resized() const {
  SimulatedJob other = *this;
  other.ranks = std::max(1, ranks / 4 * 3);
  if (StagesOf(*this) > 1) {
    other.stages /= 2;
    other.tensor_parallel /= 2;
    other.expert_parallel /= 2;
  }
  return other;
}

int SimulatedJob::GroupSize() const {
  if (layout == "zero") return 1;
  const int in_stage = ranks / StagesOf(*this);
  return layout == "moe" ? in_stage / std::gcd(in_stage, expert_parallel) : in_stage;
}

absl::StatusOr<State> SimulatedJob::StateOf(int rank) const {
  Holdings holdings(*this, rank, StagesOf(*this));
  if (layout == "405b") {
    holdings.Dense();
  } else if (layout == "moe") {
    holdings.Mixture();
  } else if (layout == "zero") {
    holdings.Zero();
  } else {
    holdings.Uniform();
  }
  return holdings.Take();
}

State::Tensor Placeholder(Dims shape) { return std::make_shared<OneElement>(std::move(shape)); }

}  // namespace shardkeep::bench

// The simulation links no LibTorch, and its loads neither make nor cast a tensor.
std::unique_ptr<shardkeep::Backend> shardkeep::MakeBackend() {
  return std::make_unique<bench::Refusing>();
}

// Tests that a save and a load on another mesh work with hundreds of ranks, as threads.
#include "absl/strings/str_cat.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

constexpr int kLayers = 8;
constexpr int kExperts = 16;

// Layers are divided between pipeline stages, and their experts between groups of a stage's ranks.
struct Parallelism {
  int stages = 1;
  int data = 1;
  int tensor = 1;
  int expert = 1;

  int ranks() const { return stages * data * tensor; }

  static Mesh Consecutive(Dims shape, int first) {
    std::vector<int> ranks(Volume(shape));
    for (int& rank : ranks) rank = first++;
    return Mesh(std::move(shape), std::move(ranks));
  }

  State StateOf(int rank, bool filled) const {
    const int in_stage = data * tensor;
    const int in_group = in_stage / expert;
    const Mesh grid = Consecutive({data, tensor}, rank / in_stage * in_stage);
    const Mesh group = Consecutive({in_group}, rank / in_group * in_group);
    State state = Map{{"step", filled ? 7 : 0}};
    const auto add = [&](const std::string& key, int base, const Sharding& sharding) {
      state[key] = filled ? Counting(sharding, rank, 10'000 * base) : Blank(sharding, rank);
    };
    for (int layer = 0; layer < kLayers; ++layer) {
      if (layer * stages / kLayers != rank / in_stage) continue;
      const std::string name = absl::StrCat("layers.", layer, ".");
      add(name + "up", layer,
          Sharding::OnMesh({96, 40}, grid, {StridedShard(0, tensor), Shard(0)}));
      add(name + "down", layer, Sharding::OnMesh({50, 96}, grid, {Shard(0), Shard(1)}));
      add(name + "norm", layer, Sharding::OnMesh({40}, grid, {Replicate(), Replicate()}));
      for (int e = 0; e < kExperts; ++e) {
        if (e * expert / kExperts != rank % in_stage / in_group) continue;
        add(absl::StrCat(name, "experts.", e), layer * kExperts + e,
            Sharding::OnMesh({30, 8}, group, {Shard(0)}));
      }
    }
    return state;
  }
};

TEST_CASE("256 ranks save, and 96 load on another mesh") {
  const Parallelism saving{.stages = 4, .data = 8, .tensor = 8, .expert = 16};
  const Parallelism loading{.stages = 2, .data = 16, .tensor = 3, .expert = 4};
  const TempFolder folder;
  RequireOk(Job(saving.ranks()).Save(folder / "c", [&](int r) { return saving.StateOf(r, true); }));
  CHECK(FilesIn(folder / "c").size() == 257);

  Job job(loading.ranks());
  for (const LoadMode mode : {LoadMode::kDirect, LoadMode::kExchange, LoadMode::kRank0}) {
    RequireOk(
        job.Load(folder / "c", [&](int r) { return loading.StateOf(r, false); }, {.mode = mode}));
    CHECK(job.loads[0].unexpected.empty());
    for (int rank = 0; rank < job.size(); ++rank) {
      const State wanted = loading.StateOf(rank, true);
      for (const auto& [key, value] : *wanted.As<Map>()) {
        CAPTURE(ToString(mode), rank, key.Text());
        const State& got = job.states[rank][key];
        REQUIRE((value.is_plain() ? got == value : NumbersOf(got) == NumbersOf(value)));
      }
    }
  }
}

}  // namespace
}  // namespace shardkeep::testing

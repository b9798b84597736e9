// Tests saves, loads and transfers with hundreds of ranks, as threads, and with many pieces.
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/exchange/waves.h"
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

TEST_CASE("rank 0 gathers, scatters and reads more pieces than fit in one wave") {
  constexpr int kRanks = 20;
  constexpr int kTensors = 3 * kPiecesInWave / kRanks;
  const auto make = [](int rank, int dim, bool filled) {
    const Sharding sharding = Sharding::OnMesh({2 * kRanks, 2}, Mesh::Line(kRanks), {Shard(dim)});
    State state = Map{{"own", PerRank(filled ? rank : -1)}};
    for (int t = 0; t < kTensors; ++t) {
      state[t] = filled ? Counting(sharding, rank, 100 * t) : Blank(sharding, rank);
    }
    return state;
  };
  const TempFolder folder;
  Job job(kRanks);
  RequireOk(job.Run([&](int rank) -> absl::Status {
    const State source = make(rank, 0, true);
    const auto& comm = job.comm(rank);
    SK_RETURN_IF_ERROR(Save(source, folder / "c", {.comm = comm}).status());
    SK_ASSIGN_OR_RETURN(const State full, Gather(source, {.comm = comm}));
    bool right = true;
    for (const int dim : {0, 1}) {
      State wanted = make(rank, dim, true);
      State scattered = make(rank, dim, false);
      State loaded = make(rank, dim, false);
      SK_RETURN_IF_ERROR(Scatter(scattered, full, {.comm = comm}).status());
      SK_RETURN_IF_ERROR(
          Load(loaded, folder / "c", {.mode = LoadMode::kRank0, .comm = comm}).status());
      for (State* state : {&scattered, &loaded}) {
        right &= (*state)["own"].As<PerRank>()->value() == rank;
        for (int t = 0; t < kTensors; ++t) right &= NumbersOf((*state)[t]) == NumbersOf(wanted[t]);
      }
    }
    return right ? absl::OkStatus() : absl::InternalError("a tensor is wrong");
  }));
}

}  // namespace
}  // namespace shardkeep::testing

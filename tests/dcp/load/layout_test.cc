// Tests that tensors saved in one layout load exactly in another, and that bad layouts are refused.
#include <cstring>

#include "shardkeep/storage/memory_store.h"
#include "support/job.h"
#include "support/oracle.h"
#include "support/random_state.h"

namespace shardkeep::testing {
namespace {

using Held = std::vector<Numbers>;

Job::Maker Filled(const Sharding& sharding) {
  return [=](int rank) { return Map{{"w", Counting(sharding, rank)}}; };
}

Held LoadAs(const Location& path, int ranks, const Sharding& sharding) {
  Job job(ranks);
  RequireOk(job.Load(path, [&](int rank) { return Map{{"w", Blank(sharding, rank)}}; }));
  return job.Held("w");
}

TEST_CASE("random states go from N ranks to M and on to K, element for element") {
  for (int seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const TempFolder root;
    // Most seeds use a store in memory. Loads from the disk are cold, since saves bypass the page
    // cache.
    const Location path = seed % 4 == 0 ? Location(root / "c") : Location(MakeMemoryStore(), "c");
    for (int generation = 0; generation < 3; ++generation) {
      const int ranks = random.Between(1, 8);
      const SaveOptions options{.overwrite = true,
                                .fail_on_differing = true,
                                .max_file_size = random.OneIn(3) ? 200 : INT64_MAX};
      Job job(ranks);
      std::vector<RandomState> states;
      states.reserve(ranks);
      for (int rank = 0; rank < ranks; ++rank) states.emplace_back(seed, generation, rank, ranks);
      if (generation == 0) {
        for (RandomState& state : states) state.Fill();
      } else {
        RequireOk(job.Run([&](int rank) { return job.LoadOn(rank, states[rank].state(), path); }));
      }
      RequireOk(
          job.Run([&](int rank) { return job.SaveOn(rank, states[rank].state(), path, options); }));
      for (const RandomState& state : states) RequireOk(state.Check());
    }
    CHECK(Ok(Verify(path)).damage.empty());
    const Location converted(MakeMemoryStore(), "converted");
    RequireOk(Convert(path, converted, {.world_size = random.Between(1, 8)}).status());
    CHECK(Ok(Diff(path, converted)).differences.empty());
  }
}

TEST_CASE("FSDP over tensor parallel keeps the order of rows") {
  const TempFolder root;
  RequireOk(Job(4).Save(root / "c", [](int rank) {
    const Numbers row = {std::vector<double>{0, 2, 1, 3}[rank]};
    return Map{{"w", DTensor(Of(row),
                             Sharding::OnMesh({4}, Mesh({2, 2}), {StridedShard(0, 2), Shard(0)}))}};
  }));
  CHECK(LoadAs(root / "c", 1, Rows({4}, 1)) == Held{{0, 1, 2, 3}});
}

TEST_CASE("uneven and empty shards") {
  const TempFolder root;
  RequireOk(Job(4).Save(root / "six", Filled(Rows({6}, 4))));
  CHECK(LoadAs(root / "six", 1, Rows({6}, 1)) == Held{{0, 1, 2, 3, 4, 5}});
  CHECK(LoadAs(root / "six", 3, Rows({6}, 3)) == Held{{0, 1}, {2, 3}, {4, 5}});
  CHECK(LoadAs(root / "six", 8, Rows({6}, 8)) == Held{{0}, {1}, {2}, {3}, {4}, {5}, {}, {}});
  RequireOk(
      Job(8).Save(root / "two", Filled(Sharding::OnMesh({2}, Mesh({2, 4}), {Shard(0), Shard(0)}))));
  CHECK(LoadAs(root / "two", 1, Rows({2}, 1)) == Held{{0, 1}});
  CHECK(LoadAs(root / "two", 3, Rows({2}, 3)) == Held{{0}, {1}, {}});
  CHECK(LoadAs(root / "two", 8, Rows({2}, 8)) == Held{{0}, {1}, {}, {}, {}, {}, {}, {}});
}

TEST_CASE("strided shards, there and back") {
  const TempFolder root;
  const Sharding strided = Sharding::OnMesh({8}, Mesh::Line(2), {StridedShard(0, 2)});
  RequireOk(Job(2).Save(root / "rows", Filled(Rows({8}, 2))));
  CHECK(LoadAs(root / "rows", 2, strided) == Held{{0, 1, 4, 5}, {2, 3, 6, 7}});
  RequireOk(Job(2).Save(root / "strided", Filled(strided)));
  CHECK(LoadAs(root / "strided", 2, Rows({8}, 2)) == Held{{0, 1, 2, 3}, {4, 5, 6, 7}});
}

TEST_CASE("fused weights load as ranges") {
  const TempFolder root;
  RequireOk(Job(1).Save(root / "c", Filled(Rows({4}, 1))));
  Job job(2);
  RequireOk(job.Load(root / "c", [](int rank) {
    return Map{
        {"w", Blank(Sharding::Ranges({4}, 0, {{rank, rank + 1}, {rank + 2, rank + 3}}), rank)}};
  }));
  CHECK(job.Held("w") == Held{{0, 2}, {1, 3}});
}

TEST_CASE("rows load as columns, cast, from many buffers") {
  const TempFolder root;
  const Dims shape = {70, 50'001};
  RequireOk(Job(2).Save(root / "c", Filled(Rows(shape, 2))));
  const Sharding columns = Sharding::OnMesh(shape, Mesh::Line(3), {Shard(1)});
  Job job(3);
  RequireOk(job.Load(root / "c", [&](int rank) {
    return Map{{"w", DTensor::Zeros(DType::kFloat64, columns, rank).value()}};
  }));
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(std::ranges::equal(job.Held("w")[rank], NumbersOf(Counting(columns, rank))));
    // Blocks that hold only other ranks' columns are skipped.
    CHECK(job.loads[rank].bytes_read < Volume(shape) * 4 * 3 / 4);
  }
}

TEST_CASE("a view stores only its elements") {
  const TempFolder root;
  const State::Tensor buffer = Zeros({16 << 20});
  const SaveReport report = Ok(Save(Map{{"view", Strided(buffer, {4, 4}, {1 << 20, 3}, 5)},
                                        {"expanded", Strided(Of({1, 2}), {2, 2}, {0, 1})}},
                                    root / "c"));
  CHECK(report.bytes_written < 400);
  CHECK(Saved(root / "c", {"view"}) == Numbers(16, 0));
  CHECK(Saved(root / "c", {"expanded"}) == Numbers{1, 2, 1, 2});
}

TEST_CASE("every dtype and odd shape comes back from Read") {
  const Location path(MakeMemoryStore(), "c");
  const std::vector<Dims> shapes = {{}, {0}, {0, 3}, {1}, {2, 3}};
  State state;
  for (int t = 0; t < kDTypeCount; ++t) {
    for (size_t s = 0; s < shapes.size(); ++s) {
      const View view = ViewOf(state[t][s] = Zeros(shapes[s], static_cast<DType>(t)));
      std::fill_n(view.data, Volume(view.shape) * SizeOf(view.dtype),
                  static_cast<std::byte>(t + 1));
    }
  }
  RequireOk(Save(state, path).status());
  State read = Ok(Read(path));
  for (int t = 0; t < kDTypeCount; ++t) {
    for (size_t s = 0; s < shapes.size(); ++s) {
      const View view = ViewOf(read[t][s]);
      const int64_t size = Volume(view.shape) * SizeOf(view.dtype);
      CHECK(view.dtype == static_cast<DType>(t));
      CHECK(view.shape == shapes[s]);
      CHECK(std::count(view.data, view.data + size, static_cast<std::byte>(t + 1)) == size);
    }
  }
}

TEST_CASE("a tensor of more than 4 GiB is exact") {
  const TempFolder root;
  constexpr int64_t kSize = (int64_t{1} << 32) + 1;
  State state = Map{{"w", Zeros({kSize}, DType::kUInt8)}};
  std::byte* const data = ViewOf(state["w"]).data;
  const int64_t marks[] = {1, int64_t{1} << 31, kSize - 1};
  for (const int64_t at : marks) data[at] = std::byte{7};
  RequireOk(Save(state, root / "c").status());
  std::memset(data, 1, kSize);
  RequireOk(Load(state, root / "c").status());
  for (const int64_t at : marks) CHECK(std::exchange(data[at], std::byte{0}) == std::byte{7});
  CHECK((data[0] == std::byte{0} && std::memcmp(data, data + 1, kSize - 1) == 0));
}

TEST_CASE("bad layouts are refused by key, and nothing is written") {
  const TempFolder root;
  const auto refuses = [&](const std::function<State(int)>& tensor,
                           std::initializer_list<std::string> words) {
    const absl::Status status =
        Job(2).Save(root / "c", [&](int rank) { return Map{{"w", tensor(rank)}}; });
    CheckError(status, Code::kInvalidArgument, {"'w'"});
    CheckError(status, Code::kInvalidArgument, words);
    CHECK(FilesIn(root / "c").empty());
  };
  const auto on = [](const Mesh& mesh, Placement placement) {
    return
        [=](int /*rank*/) { return DTensor(Zeros({2}), Sharding::OnMesh({4}, mesh, {placement})); };
  };
  refuses(on(Mesh::Line(2), Partial()), {"Partial"});
  refuses(on(Mesh::Line(2), Shard(1)), {"Shard(1)"});
  refuses(on(Mesh::Line(2), Replicate()), {"[2]", "[4]"});
  refuses(on(Mesh({2}, {0, 0}), Shard(0)), {"rank 0"});
  refuses([](int rank) { return Blank(Rows({4}, 3), rank); }, {"rank 2"});
  refuses(
      [](int rank) { return DTensor(Zeros({2}), Sharding::AtOffset({5}, {int64_t{3} * rank})); },
      {"gap", "[2]"});
  refuses([](int rank) { return DTensor(Zeros({2}), Sharding::AtOffset({3}, {rank})); },
          {"overlap", "[1]"});
  refuses([](int rank) { return Blank(Rows({4 + rank}, 2), rank); }, {"[4]", "[5]", "rank 1"});
  refuses([](int rank) { return Zeros({2}, rank == 0 ? DType::kFloat32 : DType::kInt8); },
          {"float32", "int8"});
  const State clashing[] = {1, Map{{"x", 1}}};
  refuses([&](int rank) { return clashing[rank]; }, {"disagree"});
  refuses([](int rank) { return rank == 0 ? State(Blank(Rows({4}, 2), 0)) : Map(); }, {"disagree"});
}

}  // namespace
}  // namespace shardkeep::testing

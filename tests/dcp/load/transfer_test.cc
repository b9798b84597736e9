// Tests Gather, Scatter and Reshard, which move a live state between ranks without files.
#include "shardkeep/base/status.h"
#include "shardkeep/storage/memory_store.h"
#include "support/job.h"
#include "support/oracle.h"
#include "support/random_state.h"

namespace shardkeep::testing {
namespace {

using Held = std::vector<Numbers>;
using Names = std::vector<std::string>;

// A Job that also runs Gather, Scatter and Reshard on every rank. Scatter and Reshard leave their
// results in `states` and `loads`.
struct Ranks : Job {
  using Job::Job;

  absl::StatusOr<State> Gather(const Maker& make, GatherOptions options = {}) {
    options.run.on_warning = [&](const std::string& warning) { warned.push_back(warning); };
    State full;
    SK_RETURN_IF_ERROR(Run([&](int rank) -> absl::Status {
      GatherOptions own = options;
      own.comm = comm(rank);
      SK_ASSIGN_OR_RETURN(State result, shardkeep::Gather(make(rank), own));
      if (rank == 0) full = std::move(result);
      return absl::OkStatus();
    }));
    return full;
  }

  absl::Status Scatter(const Maker& make, const State& full, const LoadOptions& options = {}) {
    return Fill(
        shardkeep::Scatter, make, [&](int rank) { return rank == 0 ? full : State(); }, options);
  }

  absl::Status Reshard(const Maker& make, const Maker& source, const LoadOptions& options = {}) {
    return Fill(shardkeep::Reshard, make, source, options);
  }

  absl::Status Fill(decltype(&shardkeep::Scatter) call, const Maker& make, const Maker& source,
                    const LoadOptions& options) {
    states.assign(size(), State());
    return Run([&](int rank) -> absl::Status {
      LoadOptions own = options;
      own.comm = comm(rank);
      own.run.on_warning = [&](const std::string& warning) { warned.push_back(warning); };
      SK_ASSIGN_OR_RETURN(loads[rank], call(states[rank] = make(rank), source(rank), own));
      return absl::OkStatus();
    });
  }
};

TEST_CASE("random states move every way, element for element") {
  std::vector<Job> jobs;
  for (int ranks = 1; ranks <= 8; ++ranks) jobs.emplace_back(ranks);
  for (int seed = 0; seed < 250; ++seed) {
    CAPTURE(seed);
    Job& job = jobs[Random(seed).Between(0, 7)];
    const TempFolder root;
    const Location path = seed % 4 == 0 ? Location(root / "c") : Location(MakeMemoryStore(), "c");
    RequireOk(job.Run([&](int rank) { return MoveEveryWay(seed, path, job.comm(rank)); }));
  }
}

TEST_CASE("a gather has every rank's keys, with ties kept, and scatters back") {
  const auto make = [](double base) {
    return [=](int rank) {
      const DTensor w = Counting(Rows({5}, 3), rank, base);
      State state = Map{{"w", w},
                        {"tied", w},
                        {"list", List{Of({base}), base}},
                        {"own", PerRank(Map{{"n", base + rank}, {"t", Of({base * rank})}})}};
      if (rank == 2) state["stage"] = Of({base + 2});
      if (rank != 0) state["some"] = PerRank(base * rank);
      return state;
    };
  };
  Ranks job(3);
  State full = Ok(job.Gather(make(10)));
  CHECK(NumbersOf(full["w"]) == Numbers{10, 11, 12, 13, 14});
  CHECK(ViewOf(full["w"]).data == ViewOf(full["tied"]).data);
  CHECK(NumbersOf(full["stage"]) == Numbers{12});
  CHECK(full["own"].As<PerRank>()->all()[2]["n"] == 12.0);

  RequireOk(job.Scatter(make(0), full));
  CHECK(job.Held("w") == Held{{10, 11}, {12, 13}, {14}});
  CHECK(NumbersOf(job.states[2]["stage"]) == Numbers{12});
  for (int rank = 0; rank < 3; ++rank) {
    State& state = job.states[rank];
    CHECK(state["list"][Key(Key::Kind::kListIndex, 1)] == 10.0);
    CHECK(state["own"].As<PerRank>()->value()["n"] == 10.0 + rank);
    CHECK(NumbersOf(state["own"].As<PerRank>()->value()["t"]) == Numbers{10.0 * rank});
    if (rank != 0) CHECK(state["some"].As<PerRank>()->value() == 10.0 * rank);
  }
}

TEST_CASE("a gather refuses false replicas, or takes the first on request") {
  const auto make = [](int rank) { return Map{{"w", Of({1.0 + rank, 0})}}; };
  Ranks job(2);
  CheckError(job.Gather(make).status(), Code::kFailedPrecondition, {"'w'", "on_differing"});
  CHECK(NumbersOf(Ok(job.Gather(make, {.on_differing = OnDiffering::kFirst}))["w"]) ==
        Numbers{1, 0});
  REQUIRE(job.warned.size() == 1);
  CHECK(job.warned[0].find("'w'") != std::string::npos);
  CheckError(job.Gather(make, {.fail_on_differing = true}).status(), Code::kInvalidArgument,
             {"'w'"});
  CHECK(Ok(job.Gather([](int /*rank*/) { return State(); })) == Map());
}

TEST_CASE("a scatter goes by name, casts, and refuses a mismatch before anything changes") {
  const auto make = [](int rank) {
    return Map{{"a", Blank(Rows({4}, 2), rank)}, {"b", Blank(Rows({4}, 2), rank)}, {"n", 0}};
  };
  Ranks job(2);
  State full =
      Map{{"n", 3}, {"b", Of({5, 6, 7, 8}, Dims{4}, DType::kBFloat16)}, {"a", Of({1, 2, 3, 4})}};
  RequireOk(job.Scatter(make, full));
  CHECK(job.Held("a") == Held{{1, 2}, {3, 4}});
  CHECK(job.Held("b") == Held{{5, 6}, {7, 8}});
  CHECK((job.states[1]["n"] == 3 && job.loads[1].cast.size() == 1));

  full["b"] = Of({5, 6});
  const absl::Status refused = job.Scatter(make, full);
  CheckError(refused, Code::kFailedPrecondition, {"the full state", "'b'", "[2]", "[4]"});
  CHECK((!StateModified(refused) && job.Held("a") == Held{{0, 0}, {0, 0}}));
  RequireOk(job.Scatter(make, Map{{"m", Map{{"x", full["a"]}}}},
                        {.strict = false, .prefix = "m", .rename = {{"x", "b"}}}));
  CHECK((job.Held("b") == Held{{1, 2}, {3, 4}} && job.loads[1].missing == Names{"a", "n"}));

  CheckError(job.Scatter(make, State()), Code::kInvalidArgument,
             {"rank 0", "the full state", "map"});
  CheckError(job.Scatter(make, make(0)), Code::kInvalidArgument, {"'a'", "Reshard"});
  CheckError(job.Scatter(make, Map{{"n", PerRank(1)}}), Code::kInvalidArgument, {"'n'", "all()"});
}

TEST_CASE("a scatter into an empty map is a broadcast") {
  Ranks job(3);
  RequireOk(job.Scatter([](int /*rank*/) { return Map(); }, Map{{"w", Of({1, 2})}, {"s", "x"}}));
  CHECK((job.Held("w") == Held(3, {1, 2}) && job.states[2]["s"] == "x"));
}

TEST_CASE("names that are one tensor in the state must be equal in the source") {
  const Dims shape = {1200, 1000};
  const auto make = [&](int rank) {
    const DTensor w = Blank(Rows(shape, 2), rank);
    return Map{{"a", w}, {"b", w}};
  };
  const auto whole = [&] { return Counting(Rows(shape, 1), 0).array(); };
  State full = Map{{"a", whole()}, {"b", whole()}};
  Ranks job(2);
  RequireOk(job.Scatter(make, full));
  CHECK(job.Held("b")[1] == NumbersOf(Counting(Rows(shape, 2), 1)));
  ViewOf(full["b"]).data[4 * Volume(shape) - 4] ^= std::byte{1};
  const absl::Status refused = job.Scatter(make, full);
  CheckError(refused, Code::kFailedPrecondition, {"rank 1", "'a'", "'b'"});
  CHECK(!StateModified(refused));
}

TEST_CASE("one tensor of the source fills two of the state") {
  const Dims shape = {1500, 1000};
  const State::Tensor w = Counting(Rows(shape, 1), 0).array();
  Ranks job(3);
  RequireOk(job.Scatter([&](int /*rank*/) { return Map{{"a", Zeros(shape)}, {"b", Zeros(shape)}}; },
                        Map{{"a", w}, {"b", w}}));
  CHECK((job.Held("a") == Held(3, NumbersOf(w)) && job.Held("b") == job.Held("a")));
}

TEST_CASE("trainers hand their weights to a group of other ranks") {
  const Sharding trained = Sharding::OnMesh({2, 4}, Mesh({3}, {0, 1, 2}), {Shard(0)});
  const Sharding served = Sharding::OnMesh({2, 4}, Mesh({2}, {4, 3}), {Shard(1)});
  Ranks job(5);
  const auto wanted = [&](int rank) -> State {
    if (rank >= 3) return Map{{"w", Blank(served, rank)}};
    return rank == 0 ? State(Map()) : State();
  };
  const auto held = [&](int rank) -> State {
    if (rank >= 3) return None();
    return Map{{"w", Counting(trained, rank)}, {"n", 1}};
  };
  RequireOk(job.Reshard(wanted, held));
  CHECK(NumbersOf(job.states[4]["w"]) == Numbers{0, 1, 4, 5});
  CHECK(NumbersOf(job.states[3]["w"]) == Numbers{2, 3, 6, 7});
  CHECK(
      (job.states[0] == Map() && job.states[1] == None() && job.loads[0].unexpected == Names{"n"}));
}

TEST_CASE("a tensor may be its own source, but not another's") {
  Ranks job(2);
  std::vector<State> mine;
  for (const double rank : {0, 1}) mine.emplace_back(Map{{"w", Of({rank + 1, rank + 3})}});
  RequireOk(job.Scatter([&](int rank) { return mine[rank]; }, mine[0]));
  CHECK(job.Held("w") == Held{{1, 3}, {1, 3}});

  const auto on = [&](const Mesh& mesh) {
    return [&, mesh](int rank) {
      return Map{{"w", DTensor(*mine[rank]["w"].As<State::Tensor>(),
                               Sharding::OnMesh({4}, mesh, {Shard(0)}))}};
    };
  };
  RequireOk(job.Reshard(on(Mesh::Line(2)), on(Mesh::Line(2))));
  const absl::Status refused = job.Reshard(on(Mesh({2}, {1, 0})), on(Mesh::Line(2)));
  CheckError(refused, Code::kInvalidArgument, {"'w'", "shares memory"});
  CHECK(!StateModified(refused));
}

TEST_CASE("rows are gathered in place into the tensor that they are part of") {
  const std::vector<State::Tensor> whole = {Of({1, 2, 0, 0}), Of({0, 0, 3, 4})};
  Ranks job(2);
  RequireOk(job.Reshard([&](int rank) { return Map{{"w", whole[rank]}}; },
                        [&](int rank) {
                          const State::Tensor rows =
                              Strided(whole[rank], {2}, {1}, int64_t{2} * rank);
                          return Map{{"w", DTensor(rows, Rows({4}, 2))}};
                        }));
  CHECK(job.Held("w") == Held(2, {1, 2, 3, 4}));
}

TEST_CASE("ranks that make different calls are told so") {
  Job job(2);
  CheckError(job.Run([&](int rank) {
    State state = Map{{"n", 1}};
    return rank == 0 ? Gather(state, {.comm = job.comm(rank)}).status()
                     : Scatter(state, {}, {.comm = job.comm(rank)}).status();
  }),
             Code::kInvalidArgument, {"'Gather'", "'Scatter'"});
}

}  // namespace
}  // namespace shardkeep::testing

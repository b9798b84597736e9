// Tests saves and loads of state that several ranks hold: replicas, supposed replicas that differ,
// tied tensors and per-rank values.
#include <catch2/generators/catch_generators.hpp>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/session.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

using Held = std::vector<Numbers>;
using Names = std::vector<std::string>;

TEST_CASE("false replicas are named, all kept, and never mixed") {
  const TempFolder root;
  const auto make = [](int rank) {
    return Map{{"layers.0", Of({2.0 * rank, 2.0 * rank + 1})}, {"same", Of({5})}, {"n", rank}};
  };
  const auto blank = [](int /*rank*/) { return Map{{"layers.0", Zeros({2})}, {"n", None()}}; };
  Job job(2);
  CheckError(job.Save(root / "c", make, {.fail_on_differing = true}), Code::kInvalidArgument,
             {"'layers.0'"});
  RequireOk(job.Save(root / "c", make));
  CHECK(job.saves[1].differing == Names{"layers.0", "n"});
  REQUIRE(job.warned.size() == 1);
  CHECK(job.warned[0].find("'layers.0'") != std::string::npos);

  RequireOk(job.Load(root / "c", blank));
  CHECK(job.Held("layers.0") == Held{{0, 1}, {2, 3}});
  CHECK(job.states[1]["n"] == 1);
  CHECK(job.loads[0].warnings.empty());

  const std::function<Sharding(int)> joined[] = {
      [](int /*rank*/) { return Rows({2}, 2); },
      [](int rank) { return Sharding::Ranges({2}, 0, {{rank, rank + 1}}); }};
  for (const auto& sharding : joined) {
    const auto shards = [&](int rank) { return Map{{"layers.0", Blank(sharding(rank), rank)}}; };
    CheckError(job.Load(root / "c", shards), Code::kFailedPrecondition, {"'layers.0'"});
    RequireOk(job.Load(root / "c", shards, {.on_differing = OnDiffering::kFirst}));
    CHECK(job.Held("layers.0") == Held{{0}, {1}});
    CHECK(job.loads[0].warnings.size() == 1);
  }

  Job larger(3);
  RequireOk(larger.Load(root / "c", blank, {.on_differing = OnDiffering::kFirst}));
  CHECK(larger.Held("layers.0") == Held(3, {0, 1}));
  CHECK(larger.warned.size() == 1);

  CHECK(Ok(Convert(root / "c", root / "same")).warnings.empty());
  CHECK(Ok(Diff(root / "c", root / "same")).differences.empty());
}

TEST_CASE("three rows that differ in a large tensor are found, unless only samples are asked for") {
  const TempFolder root;
  const auto make = [](int rank) {
    const State tensor = Zeros({50'000, 64});
    for (const int64_t row : {7, 20'011, 49'990}) {
      reinterpret_cast<float*>(ViewOf(tensor).data)[64 * row] = static_cast<float>(rank);
    }
    return Map{{"w", tensor}};
  };
  Job job(2);
  RequireOk(job.Save(root / "sampled", make, {.replica_check = ReplicaCheck::kSampled}));
  CHECK(job.saves[0].differing.empty());
  RequireOk(job.Save(root / "c", make));
  CHECK(job.saves[0].differing == Names{"w"});
  RequireOk(job.Load(root / "c", [&](int rank) { return make(1 - rank); }));
  CHECK((job.Held("w") == Held{NumbersOf(make(0)["w"]), NumbersOf(make(1)["w"])}));
}

TEST_CASE("declared replicas that have drifted are never spliced") {
  const TempFolder root;
  // The tensor is large enough that, if its copies were equal, each holder would write a part.
  const Dims shape = {1024, 1024};
  const Sharding sharding =
      GENERATE_COPY(Sharding::OnMesh(shape, Mesh::Line(4), {Replicate()}),
                    Sharding::OnMesh(shape, Mesh({2, 2}), {Replicate(), Shard(0)}));
  const int shards = sharding.mesh_layout()->placements.size() == 1 ? 1 : 2;
  const auto make = [&](int rank) {
    const int replica = rank / shards;
    return Map{{"w", Counting(sharding, rank, replica)}};
  };
  Job job(4);
  CheckError(job.Save(root / "c", make, {.fail_on_differing = true}), Code::kInvalidArgument,
             {"'w'"});
  RequireOk(job.Save(root / "c", make));
  CHECK(job.saves[0].differing == Names{"w"});
  RequireOk(job.Load(root / "c", [&](int rank) { return Map{{"w", Blank(sharding, rank)}}; }));
  for (int rank = 0; rank < 4; ++rank) CHECK((job.Held("w")[rank] == NumbersOf(make(rank)["w"])));

  for (const int ranks : {3, 4}) {
    Job other(ranks);
    const Sharding rows = Rows(shape, ranks);
    RequireOk(other.Load(root / "c", [&](int rank) { return Map{{"w", Blank(rows, rank)}}; }));
    for (int rank = 0; rank < ranks; ++rank)
      CHECK((other.Held("w")[rank] == NumbersOf(Counting(rows, rank))));
    CHECK(other.warned.size() == 1);
  }
}

// An object whose one tensor is a buffer.
struct Statistics final : Stateful {
  explicit Statistics(double mean) : state(Map{{"mean", Of({mean})}}) {}
  absl::StatusOr<State> Capture() override { return state; }
  absl::Status Restore(State /*loaded*/) override { return absl::OkStatus(); }
  absl::StatusOr<Remarks> Remark() override { return Remarks{.buffers = {"mean"}}; }
  State state;
};

TEST_CASE("of copies that differ, only an unmarked tensor's first does not stand for all") {
  const TempFolder root;
  const bool has_expert = GENERATE(false, true);
  const std::string way = GENERATE("load", "read", "gather", "export", "convert");
  CAPTURE(has_expert, way);
  const auto make = [&](int rank) {
    const Sharding everywhere = Sharding::OnMesh({1}, Mesh::Line(2), {Replicate()});
    State state = Map{{"norm", std::make_shared<Statistics>(1 + rank)},
                      {"declared", Counting(everywhere, rank, 3 + rank)},
                      {"n", 5 + rank}};
    if (has_expert) state["expert"] = Of({7.0 + rank});
    return state;
  };
  Job job(2);
  RequireOk(job.Save(root / "c", make));

  const RunOptions quiet{.on_warning = [](const std::string& /*warning*/) {}};
  State got;
  const auto take = [&](OnDiffering rule) -> absl::Status {
    got = Map{{"norm", Map{{"mean", Zeros({1})}}}, {"declared", Zeros({1})}, {"n", 0}};
    if (has_expert) got["expert"] = Zeros({1});
    if (way == "load") return Job(1).LoadOn(0, got, root / "c", {.on_differing = rule});
    if (way == "read") {
      SK_ASSIGN_OR_RETURN(got, Read(root / "c", {.run = quiet, .on_differing = rule}));
      return absl::OkStatus();
    }
    if (way == "convert") {
      SK_RETURN_IF_ERROR(
          Convert(root / "c", root / "out", {.world_size = 1, .on_differing = rule, .run = quiet})
              .status());
      return Load(got, root / "out").status();
    }
    SK_RETURN_IF_ERROR(job.Run([&](int rank) -> absl::Status {
      const auto& comm = job.comm(rank);
      if (way == "export") {
        return Export(make(rank), root / "out.pt",
                      {.on_differing = rule, .comm = comm, .run = quiet})
            .status();
      }
      SK_ASSIGN_OR_RETURN(State full,
                          Gather(make(rank), {.on_differing = rule, .comm = comm, .run = quiet}));
      if (rank == 0) got = std::move(full);
      return absl::OkStatus();
    }));
    return way == "export" ? Load(got, root / "out.pt").status() : absl::OkStatus();
  };
  if (has_expert) {
    const absl::Status refusal = take(OnDiffering::kError);
    CheckError(refusal, Code::kFailedPrecondition,
               {"under 'expert', so", "Sharded", "PerRank", "on_differing"});
    CHECK(NumbersOf(got["declared"]) == Numbers{0});
    CHECK(FilesIn(root / "").size() == 1);
  }
  RequireOk(take(has_expert ? OnDiffering::kFirst : OnDiffering::kError));
  CHECK(NumbersOf(got["norm"]["mean"]) == Numbers{1});
  CHECK(NumbersOf(got["declared"]) == Numbers{3});
  CHECK(got["n"] == 5);
  if (has_expert) CHECK(NumbersOf(got["expert"]) == Numbers{7});
}

TEST_CASE("the axes that a sub-mesh leaves out are checked") {
  const TempFolder root;
  const Sharding sharding = Sharding::OnMesh({4}, Mesh({2, 2}), {AssumedReplica(), Shard(0)});
  Job job(4);
  RequireOk(job.Save(root / "c", [&](int rank) {
    return Map{{"same", Counting(sharding, rank)},
               {"experts", Counting(sharding, rank, rank < 2 ? 0 : 10)}};
  }));
  CHECK(job.saves[0].differing == Names{"experts"});
  RequireOk(
      job.Load(root / "c", [&](int rank) { return Map{{"experts", Blank(sharding, rank)}}; }));
  CHECK(job.Held("experts") == Held{{0, 1}, {2, 3}, {10, 11}, {12, 13}});
}

TEST_CASE("stages with irregular shards under one name get their own back, or an error") {
  const TempFolder root;
  const auto half = [](int which) { return Sharding::Ranges({2}, 0, {{which, which + 1}}); };
  Job job(4);
  RequireOk(job.Save(root / "c", [&](int rank) {
    return Map{{"w", Counting(half(rank % 2), rank, rank < 2 ? 0 : 10)}};
  }));
  RequireOk(
      job.Load(root / "c", [&](int rank) { return Map{{"w", Blank(half(rank % 2), rank)}}; }));
  CHECK(job.Held("w") == Held{{0}, {1}, {10}, {11}});
  CheckError(
      job.Load(root / "c", [&](int rank) { return Map{{"w", Blank(half(rank / 2), rank)}}; }),
      Code::kFailedPrecondition, {"'w'", "which group"});
}

TEST_CASE("replicas are written once") {
  const TempFolder root;
  Job job(4);
  RequireOk(job.Save(root / "c", [](int rank) {
    return Map{{"w", Counting(Sharding::OnMesh({1024, 1024}, Mesh::Line(4), {Replicate()}), rank)}};
  }));
  for (const SaveReport& report : job.saves) CHECK(report.bytes_written / 1024 == 1024);
  CHECK(
      std::ranges::equal(Saved(root / "c", {"w"}), NumbersOf(Counting(Rows({1024, 1024}, 1), 0))));
}

TEST_CASE("the plan is kept while the structure is, and follows every change") {
  const TempFolder root;
  Job job(2);
  const auto save = [&](double second, bool extra) {
    RequireOk(job.Save(root / "c",
                       [&](int rank) {
                         State state = Map{{"w", Of({rank == 0 ? 0 : second})}};
                         if (extra && rank == 1) state["extra"] = Of({9});
                         return state;
                       },
                       {.overwrite = true}));
    CHECK(job.saves[0].differing == (second == 0 ? Names{} : Names{"w"}));
    RequireOk(job.Load(root / "c", [](int /*rank*/) { return Map{{"w", Of({-1})}}; }));
    CHECK(job.Held("w") == Held{{0}, {second}});
    CHECK(job.loads[0].unexpected == (extra ? Names{"extra"} : Names{}));
    return job.comm(0)->session().save_plan;
  };
  const auto plan = save(0, false);
  CHECK(save(0, false) == plan);
  CHECK(save(1, false) == plan);
  CHECK(save(0, false) == plan);
  CHECK(save(0, true) != plan);
}

TEST_CASE("tied weights are stored once, and look-alikes twice") {
  const TempFolder root;
  const Sharding rows = Rows({2, 1024}, 3);
  Job job(3);
  RequireOk(job.Save(root / "c", [&](int rank) {
    const DTensor shared = Counting(rows, rank);
    return Map{{"embed", shared},
               {"head", shared},
               {"equal", Counting(rows, rank)},
               {"other", Counting(rows, rank, 1)}};
  }));
  CHECK(job.saves[0].bytes_written / 4096 == 3);
  State read = Ok(Read(root / "c"));
  CHECK(ViewOf(read["embed"]).data == ViewOf(read["head"]).data);
  CHECK(ViewOf(read["embed"]).data != ViewOf(read["equal"]).data);

  const Numbers expected = NumbersOf(Counting(rows, 1));
  RequireOk(job.Load(root / "c", [&](int rank) {
    return Map{{"embed", Blank(rows, rank)}, {"head", Blank(rows, rank)}};
  }));
  CHECK((job.Held("embed")[1] == expected && job.Held("head")[1] == expected));

  const auto load_tied = [&](const char* first) {
    return job.Load(root / "c", [&](int rank) {
      const DTensor shared = Blank(rows, rank);
      // Another object on the same memory. The last rank's shard is empty, so it sees no tie.
      const View view = ViewOf(shared);
      return Map{{first, DTensor(Strided(shared.array(), view.shape, view.strides), rows)},
                 {"embed", shared}};
    });
  };
  for (const char* first : {"head", "equal", "never saved"}) {
    RequireOk(load_tied(first));
    CHECK(job.Held(first)[1] == expected);
  }
  CheckError(load_tied("other"), Code::kFailedPrecondition,
             {"'other'", "'embed'", "different values"});
  CHECK(job.Held("embed")[0] == Numbers(1024, 0));
}

TEST_CASE("views of one buffer are not tied") {
  const TempFolder root;
  const State::Tensor buffer = Of({1, 2, 3, 4});
  RequireOk(Save(Map{{"a", Strided(buffer, {2}, {1})},
                     {"b", Strided(buffer, {2}, {2})},
                     {"c", Strided(buffer, {2}, {1}, 2)}},
                 root / "c")
                .status());
  CHECK(Saved(root / "c", {"b"}) == Numbers{1, 3});
  CHECK(Saved(root / "c", {"c"}) == Numbers{3, 4});
}

TEST_CASE("a per-rank subtree comes back by rank") {
  const TempFolder root;
  Job job(2);
  RequireOk(job.Save(root / "c", [](int rank) {
    return Map{{"own", PerRank(Map{{"seen", Of(Numbers(rank + 1, 7))},
                                   {"cursor", 10 + rank},
                                   {"empty", Zeros({0})}})}};
  }));
  CHECK(job.warned.empty());
  const auto partial = [](int rank) {
    return Map{{"own", PerRank(Map{{"seen", Zeros({rank + 1})}, {"cursor", 0}})}};
  };
  CheckError(job.Load(root / "c", partial), Code::kFailedPrecondition, {"'own.empty'"});
  RequireOk(job.Load(root / "c", partial, {.on_unexpected = Policy::kReport}));
  State& second = job.states[1]["own"].As<PerRank>()->value();
  CHECK(NumbersOf(second["seen"]) == Numbers{7, 7});
  CHECK(second["cursor"] == 11);
  CHECK(job.loads[0].unexpected == Names{"own.empty"});

  CheckError(
      job.Load(root / "c",
               [](int /*rank*/) { return Map{{"own", PerRank(Map{{"seen", Zeros({1})}})}}; }),
      Code::kFailedPrecondition, {"'own.seen'", "[2]"});
  RequireOk(job.Load(root / "c", [](int /*rank*/) { return Map(); }));
  CHECK(job.states[1]["own"].As<PerRank>()->value()["cursor"] == 11);

  RequireOk(Convert(root / "c", root / "one", {.world_size = 1}).status());
  CHECK(Ok(Diff(root / "c", root / "one")).differences.empty());
  CheckError(Job(1).Load(root / "one", [](int /*rank*/) { return Map(); }),
             Code::kFailedPrecondition, {"'own'", "2 ranks"});
  CHECK(NumbersOf(Ok(Read(root / "one"))["own"].As<PerRank>()->all()[1]["seen"]) == Numbers{7, 7});
}

TEST_CASE("a change of size is reported both ways, as the PerRank says") {
  for (const auto& [before, after] : {std::pair(4, 2), std::pair(2, 4)}) {
    const TempFolder root;
    RequireOk(
        Job(before).Save(root / "c", [](int rank) { return Map{{"cursor", PerRank(10 + rank)}}; }));
    Job job(after);
    const auto load = [&](OnResize policy) {
      return job.Load(root / "c",
                      [&](int /*rank*/) { return Map{{"cursor", PerRank(-1, policy)}}; });
    };
    const auto last = [&] { return *job.states.back()["cursor"].As<PerRank>(); };
    CheckError(load(OnResize::kError), Code::kFailedPrecondition,
               {"'cursor'", std::to_string(before) + " ranks", std::to_string(after) + " ranks"});
    RequireOk(load(OnResize::kSkip));
    CHECK(last().value() == -1);
    CHECK(job.loads[0].warnings.size() == 1);
    RequireOk(load(OnResize::kAll));
    CHECK(std::ssize(last().all()) == before);
    CHECK(last().all()[before - 1] == 9 + before);
    RequireOk(load(OnResize::kKeep));
    CHECK(last().value() == (after < before ? 11 : -1));
  }
}

TEST_CASE("per-rank keys survive a change of the other axes") {
  const TempFolder root;
  RequireOk(Job(4).Save(
      root / "c", [](int rank) { return Map{{"cursor", PerRank(10 + rank / 2, rank / 2)}}; }));
  Job job(2);
  RequireOk(
      job.Load(root / "c", [](int rank) { return Map{{"cursor", PerRank(None(), 1 - rank)}}; }));
  CHECK(job.states[0]["cursor"].As<PerRank>()->value() == 11);
  CHECK(job.states[1]["cursor"].As<PerRank>()->value() == 10);
}

}  // namespace
}  // namespace shardkeep::testing

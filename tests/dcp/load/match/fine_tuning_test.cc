// Tests the options for loading a checkpoint into a state that differs from the saved one: parts,
// drop, rename, overrides and resize.
#include <catch2/generators/catch_generators.hpp>

#include "support/job.h"

namespace shardkeep::testing {
namespace {

using Names = std::vector<std::string>;

// A Stateful that fails any load that captures or restores it.
struct Untouchable final : Stateful {
  absl::StatusOr<State> Capture() override { return absl::InternalError("captured"); }
  absl::Status Restore(State /*loaded*/) override { return absl::InternalError("restored"); }
};

struct Pretrained {
  void Given(const Job::Maker& make) const {
    RequireOk(Job(2).Save(path, make, {.overwrite = true}));
  }
  void Given(const State& state) const {
    Given([&](int /*rank*/) { return state; });
  }

  // Returns a rank's rows of the tensor 100, 101, ...
  static State Own(const Dims& shape, int rank) { return Counting(Rows(shape, 3), rank, 100); }

  const LoadReport& report() const { return job.loads[2]; }

  TempFolder root;
  std::string path = root / "c";
  Job job{3};
};

TEST_CASE_METHOD(Pretrained, "only the chosen parts are loaded, or even looked at") {
  Given(
      Map{{"model", Map{{"body.w", Of({1})}, {"head.w", Of({2})}}}, {"optimizer", 3}, {"step", 4}});
  const auto make = [](int /*rank*/) {
    return Map{{"model", Map{{"body.w", Of({0})}, {"head.w", Of({0, 0})}}},
               {"optimizer", std::make_shared<Untouchable>()},
               {"step", 0},
               {"new", 0}};
  };
  RequireOk(job.Load(path, make, {.parts = {"model.body", "step"}}));
  CHECK(NumbersOf(job.states[1]["model"]["body.w"]) == Numbers{1});
  CHECK(job.states[1]["step"] == State(4));
  CHECK((report().missing.empty() && report().unexpected.empty() && report().warnings.empty()));
  CheckError(job.Load(path, make, {.parts = {"step", "mode"}}), Code::kInvalidArgument, {"'mode'"});
  CheckError(job.Load(path, make, {.parts = {"new"}}), Code::kFailedPrecondition, {"lacks 'new'"});
}

TEST_CASE_METHOD(Pretrained, "dropped keys keep their values, and are no fault") {
  Given([](int rank) {
    return Map{{"model", Map{{"w", Of({1})}, {"head", Map{{"w", Of({2})}, {"old", 1}}}}},
               {"own", PerRank(Map{{"head", rank}, {"n", 5}}, 0)}};
  });
  const auto make = [](int /*rank*/) {
    return Map{{"model", Map{{"w", Of({0})}, {"head.w", Of({7, 8})}, {"head.new", 9}}},
               {"own", PerRank(Map{{"head", -1}, {"n", 0}}, 0)}};
  };
  RequireOk(job.Load(path, make, {.drop = {"*.he[a]d", "tail*"}}));
  CHECK(NumbersOf(job.states[2]["model"]["w"]) == Numbers{1});
  CHECK(NumbersOf(job.states[2]["model"]["head.w"]) == Numbers{7, 8});
  CHECK(job.states[1]["own"].As<PerRank>()->value() == Map{{"head", -1}, {"n", 5}});
  CHECK(report().unexpected.empty());
  CHECK(job.warned == Names{"the pattern 'tail*' of `drop` matches no key"});
}

TEST_CASE_METHOD(Pretrained, "the EMA loads as the model, which gives what the EMA lacks") {
  const bool flat = GENERATE(false, true);
  if (flat) {
    Given(Map{{"model.w", Of({1})}, {"model.mean", Of({2})}, {"ema.module.w", Of({3})}});
  } else {
    Given(Map{{"model", Map{{"w", Of({1})}, {"mean", Of({2})}}},
              {"ema", Map{{"module.w", Of({3})}}}});
  }
  const auto make = [](int /*rank*/) { return Map{{"model.w", Of({0})}, {"model.mean", Of({0})}}; };
  RequireOk(job.Load(path, make, {.rename = {{"ema.module", "model"}}}));
  CHECK(job.Held("model.w")[2] == Numbers{3});
  CHECK(job.Held("model.mean")[2] == Numbers{2});
  CHECK(job.warned.empty());
  RequireOk(job.Load(path, make, {.rename = {{"emma", "model"}}}));
  CHECK(job.warned == Names{"`rename` has 'emma', but nothing is saved under that name"});
}

TEST_CASE_METHOD(Pretrained, "an override takes the place of what was saved, or not saved") {
  Given(Map{{"table", Of({1, 2})}, {"tied", Of({1, 2})}, {"lr", 0.1}, {"w", Of({5})}});
  const auto make = [](int rank) {
    const State table = Own({3, 2}, rank);
    State state = Map{{"table", table}, {"tied", table}, {"lr", 0}, {"w", Of({0})}};
    if (rank == 1) state["stage"]["new"] = Of({0});
    return state;
  };
  const State table = Of({1, 2, 3, 4, 5, 6}, Dims{3, 2}, DType::kFloat64);
  RequireOk(
      job.Load(path, make, {.overrides = {{"tied", table}, {"lr", 0.5}, {"stage.new", Of({9})}}}));
  CHECK(job.Held("table") == std::vector<Numbers>{{1, 2}, {3, 4}, {5, 6}});
  CHECK(job.Held("w")[0] == Numbers{5});
  CHECK(job.states[2]["lr"] == State(0.5));
  CHECK(NumbersOf(job.states[1]["stage"]["new"]) == Numbers{9});

  const auto with = [&](const Map& overrides) {
    return job.Load(path, make, {.strict = false, .overrides = overrides});
  };
  CheckError(with({{"table", Of({1})}}), Code::kInvalidArgument, {"'table'", "[1]", "[3, 2]"});
  CheckError(with({{"tabel", table}}), Code::kInvalidArgument, {"'tabel'"});
  CheckError(with({{"table", Own({3, 2}, 0)}}), Code::kInvalidArgument, {"'table'", "whole"});
  CHECK(job.Held("w")[0] == Numbers{0});
}

TEST_CASE_METHOD(Pretrained, "shapes may differ by trailing ones, and in no other way") {
  Given([](int rank) {
    return Map{{"conv", Counting(Rows({3, 2, 1, 1}, 2), rank)},
               {"linear", Counting(Rows({3}, 2), rank)},
               {"scalar", Zeros({})},
               {"leading", Zeros({1, 3})}};
  });
  const auto make = [](int rank) {
    return Map{{"conv", Own({3, 2}, rank)},
               {"linear", Own({3, 1, 1}, rank)},
               {"scalar", Of({7})},
               {"leading", Zeros({3})}};
  };
  CheckError(job.Load(path, make, {.strict = false}), Code::kFailedPrecondition,
             {"'conv'", "'linear'", "'scalar'", "'leading'", "nothing would be loaded"});
  RequireOk(job.Load(path, make, {.strict = false, .ignore_trailing_ones = true}));
  CHECK(job.Held("conv") == std::vector<Numbers>{{0, 1}, {2, 3}, {4, 5}});
  CHECK(job.Held("linear") == std::vector<Numbers>{{0}, {1}, {2}});
  CHECK(job.Held("scalar")[1] == Numbers{0});
  CHECK(report().resized.size() == 3);
  CHECK(report().mismatched == std::vector<Mismatch>{{"leading", "float32 [1, 3]", "float32 [3]"}});
}

TEST_CASE_METHOD(Pretrained, "named tensors are padded or cut, in any dimension") {
  Given([](int rank) {
    const State table = Counting(Rows({3, 2}, 2), rank);
    return Map{{"table", table}, {"tied", table}, {"other", Of({1})}};
  });
  const Padding padding = GENERATE(Padding::kKeep, Padding::kZeros);
  for (const Dims& shape : {Dims{7, 2}, Dims{2, 2}, Dims{5, 1}, Dims{2, 3}, Dims{6, 4}}) {
    CAPTURE(ToString(shape));
    const auto make = [&](int rank) {
      const State table = Own(shape, rank);
      return Map{{"table", table}, {"tied", table}};
    };
    RequireOk(job.Load(path, make, {.resize = {"t*"}, .padding = padding}));
    Numbers expected;
    for (int64_t i = 0; i < Volume(shape); ++i) {
      const int64_t row = i / shape[1];
      const int64_t column = i % shape[1];
      const int64_t pad = padding == Padding::kKeep ? 100 + i : 0;
      expected.push_back(static_cast<double>(row < 3 && column < 2 ? 2 * row + column : pad));
    }
    Numbers held;
    for (const Numbers& rows : job.Held("table")) held.insert(held.end(), rows.begin(), rows.end());
    CHECK(held == expected);
    CHECK(report().resized.at(0) ==
          Mismatch{"table", "float32 [3, 2]", "float32 " + ToString(shape)});
  }
  const auto make = [](int /*rank*/) { return Map{{"table", Zeros({6})}, {"other", Zeros({2})}}; };
  CheckError(job.Load(path, make, {.resize = {"table"}}), Code::kFailedPrecondition,
             {"'table'", "'other'"});
}

TEST_CASE_METHOD(Pretrained, "extra state never fails a load that is not strict") {
  Given([](int rank) {
    return Map{{"w", Of({1})},
               {"a._extra_state", Of({1, 2})},
               {"b._extra_state", Counting(Rows({2}, 2), rank)},
               {"c._extra_state", PerRank(rank)},
               {"d._extra_state", PerRank(rank)},
               {"e._extra_state", "text"}};
  });
  std::vector<int> numbers(3);
  const auto make = [&](int rank) {
    return Map{{"w", Of({0})},
               {"a._extra_state", Of({0})},
               {"b._extra_state", None()},
               {"c._extra_state", None()},
               {"d._extra_state", PerRank(0)},
               {"e._extra_state", Ref(numbers[rank])},
               {"f._extra_state", Map{{"scale", 1}}}};
  };
  CHECK_FALSE(job.Load(path, make).ok());
  RequireOk(job.Load(
      path, make, {.strict = false, .on_missing = Policy::kError, .on_mismatch = Policy::kError}));
  CHECK(job.Held("w")[0] == Numbers{1});
  CHECK(report().mismatched.size() == 3);
  CHECK(report().missing == Names{"f._extra_state.scale"});
  CHECK(report().warnings.size() == 2);
}

}  // namespace
}  // namespace shardkeep::testing

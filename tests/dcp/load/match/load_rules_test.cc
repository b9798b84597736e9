// Tests how a load matches a state with a checkpoint: what it replaces, reports and refuses.
#include <cmath>
#include <limits>

#include "support/job.h"

namespace shardkeep::testing {
namespace {

using Names = std::vector<std::string>;

// A Stateful that saves `state`, and replaces `state` with whatever is loaded.
struct Keeper final : Stateful {
  explicit Keeper(State initial) : state(std::move(initial)) {}
  absl::StatusOr<State> Capture() override { return state; }
  absl::Status Restore(State loaded) override {
    state = std::move(loaded);
    return absl::OkStatus();
  }
  State state;
};

struct OnDisk {
  void Given(const State& state) const {
    RequireOk(Save(state, path, {.overwrite = true}).status());
  }

  TempFolder root;
  std::string path = root / "c";
};

TEST_CASE_METHOD(OnDisk, "another shape is an error on every rank, and nothing changes") {
  Given(Map{{"a", Of({1, 2})}, {"w", Of({1, 2, 3, 4})}, {"n", 5}});
  for (const int64_t wanted : {6, 2}) {
    Job job(2);
    const absl::Status status = job.Load(path, [&](int rank) {
      State state = Map{{"a", Zeros({2})}, {"n", 0}};
      if (rank == 1) state["w"] = Zeros({wanted});
      return state;
    });
    CheckError(status, Code::kFailedPrecondition, {"'w'", "[4]", ToString(Dims{wanted})});
    CHECK_FALSE(StateModified(status));
    CHECK(job.Held("a") == std::vector<Numbers>{{0, 0}, {0, 0}});
    CHECK(job.states[0]["n"] == 0);
  }
}

TEST_CASE_METHOD(OnDisk, "the report lists casts and missing, unexpected and mismatched keys") {
  Given(Map{
      {"a", Of({1.5, 257})}, {"b", Of({1})}, {"ints", Of({1}, Dims{1}, DType::kInt32)}, {"v", 1}});
  State state =
      Map{{"a", Zeros({2}, DType::kBFloat16)}, {"c", Of({9})}, {"ints", Of({9})}, {"v", Of({9})}};
  CheckError(Load(state, path).status(), Code::kFailedPrecondition, {"lacks 'c'", "'ints'", "'v'"});
  CheckError(Load(state, path, {.strict = false, .on_missing = Policy::kError}).status(),
             Code::kFailedPrecondition, {"'c'"});
  const LoadReport report = Ok(Load(state, path, {.strict = false}));
  CHECK(report.cast == std::vector<Mismatch>{{"a", "float32 [2]", "bfloat16 [2]"}});
  CHECK(report.missing == Names{"c"});
  CHECK(report.unexpected == Names{"b"});
  CHECK(report.mismatched == std::vector<Mismatch>{{"ints", "int32 [1]", "float32 [1]"},
                                                   {"v", "a plain value", "float32 [1]"}});
  CHECK(NumbersOf(state["a"]) == Numbers{1.5, 256});
  for (const char* kept : {"c", "ints", "v"}) CHECK(NumbersOf(state[kept]) == Numbers{9});
}

TEST_CASE_METHOD(OnDisk, "a cast that would make a finite number infinite is an error") {
  const double infinity = std::numeric_limits<double>::infinity();
  Given(Map{{"fits", Of({65519, -infinity})}, {"large", Of({1, 100'000})}});
  const auto halves = [](const char* key) {
    return [key](int rank) {
      return Map{{key, DTensor::Zeros(DType::kFloat16, Rows({2}, 2), rank).value()}};
    };
  };
  Job job(2);
  RequireOk(job.Load(path, halves("fits")));
  CHECK(job.Held("fits") == std::vector<Numbers>{{65504}, {-infinity}});
  for (const bool strict : {true, false}) {
    CheckError(job.Load(path, halves("large"), {.strict = strict}), Code::kFailedPrecondition,
               {"'large'", "too large for float16"});
  }

  State half = Map{{"large", Zeros({2}, DType::kFloat16)}};
  const State source = Ok(Read(path));
  CheckError(Scatter(half, source).status(), Code::kFailedPrecondition, {"'large'"});
  CheckError(Load(half, path, {.overrides = {{"large", Of({1, -70'000})}}}).status(),
             Code::kFailedPrecondition, {"'large'"});
  CheckError(Convert(path, root / "out.pt", {.dtype = DType::kFloat16}).status(),
             Code::kFailedPrecondition, {"'large'"});
  CHECK(FilesIn(root / "") == Names{path});
}

TEST_CASE_METHOD(OnDisk, "an 8-bit float is not widened without its scale") {
  const State narrow = Of({2, 448}, Dims{2}, DType::kFloat8E4M3Fn);
  Given(Map{{"fc.weight", narrow},
            {"fc.weight_scale_inv", Of({0.005})},
            {"plain", Of({2, 448}, Dims{2}, DType::kFloat8E4M3Fn)}});
  const auto wide = [](const char* key) {
    return [key](int /*rank*/) { return Map{{key, Zeros({2}, DType::kBFloat16)}}; };
  };
  Job job(2);
  CheckError(job.Load(path, wide("fc.weight"), {.strict = false}), Code::kFailedPrecondition,
             {"'fc.weight'", "'fc.weight_scale_inv'"});
  CHECK(job.Held("fc.weight")[0] == Numbers{0, 0});
  RequireOk(job.Load(path, wide("plain")));
  CHECK(job.Held("plain")[1] == Numbers{2, 448});
  RequireOk(job.Load(path, [&](int rank) {
    State state = wide("fc.weight")(rank);
    state["fc.weight_scale_inv"] = Zeros({1});
    return state;
  }));
  CHECK(job.Held("fc.weight")[1] == Numbers{2, 448});
}

TEST_CASE_METHOD(OnDisk, "a map of plain values takes all that was saved in it") {
  const State seen = Map{{"a", 1}, {"b", 2}, {"more", Map{{7, "x"}}}};
  Given(Map{{"seen", seen}, {"mixed", Map{{"w", Of({1})}, {"m", 3}, {"n", 4}}}, {"other", 5}});
  Job job(2);
  RequireOk(job.Load(path, [](int /*rank*/) {
    return Map{{"seen", Map{{"a", 0}}}, {"mixed", Map{{"w", Zeros({1})}, {"m", 0}}}};
  }));
  CHECK(job.states[1]["seen"] == seen);
  CHECK(job.states[1]["mixed"]["n"] == 4);
  CHECK(job.loads[0].unexpected == Names{"other"});

  // A rank's map takes all saved values, whichever keys the other ranks' maps have.
  RequireOk(
      job.Load(path, [](int rank) { return Map{{"seen", Map{{rank == 0 ? "a" : "b", 0}}}}; }));
  CHECK(job.states[0]["seen"] == seen);
}

TEST_CASE_METHOD(OnDisk,
                 "below the top level, a tensor that is left out beside others is an error") {
  Given(Map{{"model", Map{{"0.w", Of({1})}, {"1.w", Of({2})}}},
            {"list", List{Of({3}), Of({4})}},
            {"beside", Of({5})}});
  const auto layer = [](int rank) {
    return Map{{"model", Map{{rank == 0 ? "0.w" : "1.w", Zeros({1})}}}};
  };
  Job job(1);
  CheckError(job.Load(path, layer), Code::kFailedPrecondition, {"no rank wants 'model.1.w'."});
  CHECK(NumbersOf(job.states[0]["model"]["0.w"]) == Numbers{0});
  CheckError(job.Load(path, [](int /*rank*/) { return Map{{"list", List{Zeros({1})}}}; }),
             Code::kFailedPrecondition, {"no rank wants 'list.1'."});
  RequireOk(job.Load(path, layer, {.on_unexpected = Policy::kReport}));
  CHECK(NumbersOf(job.states[0]["model"]["0.w"]) == Numbers{1});

  Job stages(2);
  RequireOk(stages.Load(path, layer));
  CHECK(stages.loads[0].unexpected == Names{"list.0", "list.1", "beside"});
}

TEST_CASE_METHOD(OnDisk, "objects take their turns in one order on every rank") {
  struct Witness final : Stateful {
    Witness(Names& all, std::string own, State held)
        : calls(all), name(std::move(own)), state(std::move(held)) {}
    absl::StatusOr<State> Capture() override {
      calls.push_back("capture " + name);
      return state;
    }
    absl::Status Restore(State /*loaded*/) override {
      calls.push_back("restore " + name);
      return absl::OkStatus();
    }
    Names& calls;
    std::string name;
    State state;
  };
  std::vector<Names> calls(2);
  const auto make = [&](int rank) {
    calls[rank].clear();
    const auto witness = [&](const std::string& name, const State& held) -> State {
      return std::make_shared<Witness>(calls[rank], name, held);
    };
    Names keys = {"a", "b", "own", "own too"};
    if (rank == 1) std::ranges::reverse(keys);
    State state = Map();
    for (const std::string& key : keys) {
      state[key] = witness(key, 1);
      if (key == "a") state[key] = witness(key, Map{{"inner", witness("inner", 1)}});
      if (key.starts_with("own")) state[key] = PerRank(witness(key, 1));
    }
    return state;
  };
  Job job(2);
  RequireOk(job.Save(path, make));
  Names expected = {"capture a", "capture inner", "capture b", "capture own", "capture own too"};
  CHECK(calls == std::vector<Names>(2, expected));
  RequireOk(job.Load(path, make));
  expected.insert(expected.end(),
                  {"restore inner", "restore a", "restore b", "restore own", "restore own too"});
  CHECK(calls == std::vector<Names>(2, expected));
}

TEST_CASE_METHOD(OnDisk, "an opaque value is refused before anything changes") {
  const State config = List{Typed{"opaque", {"train.Config"}}};
  Given(Map{{"w", Of({1})}, {"n", 2}, {"config", config}, {"own", PerRank(config)}});
  Job job(1);
  for (const std::string key : {"config", "own"}) {
    const absl::Status status = job.Load(path, [&](int /*rank*/) {
      return Map{
          {"w", Zeros({1})}, {"n", 0}, {key, key == "own" ? State(PerRank(None())) : State()}};
    });
    CheckError(status, Code::kUnimplemented, {"'" + key + "'", "train.Config", "`drop`"});
    CHECK_FALSE(StateModified(status));
    CHECK(job.Held("w")[0] == Numbers{0});
    CHECK(job.states[0]["n"] == 0);
  }
  RequireOk(job.Load(path, [](int /*rank*/) { return Map{{"w", Zeros({1})}, {"n", 0}}; }));
  CHECK(job.Held("w")[0] == Numbers{1});
  CHECK(job.states[0]["n"] == 2);
  CHECK(Ok(Read(path))["config"] == config);
}

TEST_CASE_METHOD(OnDisk, "keys inside an object that no rank wants are errors") {
  Given(Map{{"model", Map{{"a", Of({1})}, {"b", Of({2})}, {"more", Map{{"n", 3}}}}},
            {"other", Of({4})}});
  const auto wanting = [](const char* key) {
    return std::make_shared<Keeper>(Map{{key, Zeros({1})}});
  };
  State state = Map{{"model", wanting("a")}};
  CheckError(Load(state, path).status(), Code::kFailedPrecondition, {"no rank wants 'model.b'."});

  const std::shared_ptr<Keeper> stages[] = {wanting("a"), wanting("b")};
  Job job(2);
  RequireOk(job.Load(path, [&](int rank) { return Map{{"model", stages[rank]}}; }));
  CHECK(job.loads[1].unexpected == Names{"other"});
  CHECK(NumbersOf(stages[1]->state["b"]) == Numbers{2});
  CHECK(stages[1]->state["more"] == Map{{"n", 3}});
}

TEST_CASE_METHOD(OnDisk, "an object without tensors takes none of other ranks") {
  Job job(2);
  const auto stages = [](double base) {
    return [=](int rank) {
      State own = Map();
      if (rank == 0) own["w"] = Counting(Rows({2}, 1), 0, base);
      return Map{{"model", std::make_shared<Keeper>(own)},
                 {"loss", std::make_shared<Keeper>(Map())}};
    };
  };
  RequireOk(job.Save(path, stages(1)));
  RequireOk(job.Load(path, stages(0)));
  CHECK(job.loads[1].unexpected.empty());
  CheckError(job.Load(path, [&](int /*rank*/) { return stages(0)(1); }), Code::kFailedPrecondition,
             {"no rank wants 'model.w'"});
}

TEST_CASE_METHOD(OnDisk, "an object's own NotFound does not pass for an absent checkpoint") {
  struct Lost final : Stateful {
    explicit Lost(bool at_once) : early(at_once) {}
    absl::StatusOr<State> Capture() override {
      if (early) return absl::NotFoundError("no dataset");
      return State(0);
    }
    absl::Status Restore(State /*loaded*/) override { return absl::NotFoundError("no dataset"); }
    bool early;
  };
  Given(Map{{"loader", 1}});
  for (const bool early : {true, false}) {
    State state = Map{{"loader", std::make_shared<Lost>(early)}};
    CheckError(Load(state, path).status(), Code::kFailedPrecondition, {"'loader'", "no dataset"});
  }
}

TEST_CASE_METHOD(OnDisk, "plain values keep their types over two generations") {
  const State values = Map{{25, 1},
                           {"25", 2},
                           {"a.b", 3},
                           {"a", Map{{"b", 4}}},
                           {"", "empty key"},
                           {-1, INT64_MIN},
                           {"huge", UINT64_MAX},
                           {"none", None()},
                           {"yes", true},
                           {"zero", -0.0},
                           {"nan", std::nan("7")},
                           {"bytes", Bytes{std::string("\0\xff", 2)}},
                           {"large", std::string(5 << 20, 'x')},
                           {"tuple", Tuple{0, None(), 1}},
                           {"map", Map()},
                           {"unit", Tuple()},
                           {"list", List{Map{{"lr", 0.1}, {7, List()}}, Map{{"lr", 0.2}}}}};
  Given(values);
  State state = Map();
  RequireOk(Load(state, path).status());
  Given(state);
  CHECK(Ok(Read(path)) == values);

  State some = Map{{"list", List()}, {"25", 0}, {25, 0}, {"a", None()}};
  RequireOk(Load(some, path).status());
  CHECK(some == Map{{"list", *values.Find({"list"})}, {"25", 2}, {25, 1}, {"a", Map{{"b", 4}}}});
}

TEST_CASE_METHOD(OnDisk, "an empty container grows whole tensors, but never sharded ones") {
  RequireOk(Job(2).Save(path, [](int rank) {
    return Map{{"history", List{Of({1}), Tuple{"x", Of({2})}}},
               {"moments", Map{{"w", Counting(Rows({4}, 2), rank)}}}};
  }));
  State state = Map{{"history", List()}};
  RequireOk(Load(state, path).status());
  CHECK(ToString(state) == "{'history': [<tensor>, ('x', <tensor>)]}");
  CHECK(NumbersOf(state["history"][1][1]) == Numbers{2});

  State grown = Map{{"moments", Map()}};
  CheckError(Load(grown, path).status(), Code::kFailedPrecondition,
             {"'moments.w'", "Optimizer", "Read"});
  CHECK(grown == Map{{"moments", Map()}});
}

TEST_CASE_METHOD(OnDisk, "dotted names match across nestings, where they are unambiguous") {
  Given(Map{{"model.h.0", Of({1})}, {"model.n", 2}, {"x.y.z", 3}, {"x.y", Map{{"z", 4}}}});
  State state = Map{{"model", Map{{"h", List{Zeros({1})}}, {"n", 0}}}};
  RequireOk(Load(state, path).status());
  CHECK(NumbersOf(state["model"]["h"][0]) == Numbers{1});
  CHECK(state["model"]["n"] == 2);

  State unclear = Map{{"x", Map{{"y.z", 0}}}};
  CheckError(Load(unclear, path).status(), Code::kFailedPrecondition, {"'x.y.z'", "ambiguous"});
  State twice = Map{{"model.n", 0}, {"model", Map{{"n", 0}}}};
  CHECK(Ok(Load(twice, path, {.strict = false})).missing == Names{"model.n"});
}

TEST_CASE_METHOD(OnDisk, "a prefix and renames choose what is loaded where") {
  Given(Map{{"ema", Map{{"old.w", Of({1})}, {"b", Of({2})}}}, {"model", Map{{"b", Of({3})}}}});
  State state = Map{{"new", Map{{"w", Zeros({1})}}}, {"b", Zeros({1})}};
  CHECK(Ok(Load(state, path, {.prefix = "ema", .rename = {{"old", "new"}}})).unexpected.empty());
  CHECK(NumbersOf(state["new"]["w"]) == Numbers{1});
  CHECK(NumbersOf(state["b"]) == Numbers{2});
  CheckError(Load(state, path, {.prefix = "em"}).status(), Code::kFailedPrecondition, {"'em'"});
  CheckError(Load(state, path, {.rename = {{"ema", "x"}, {"model", "x"}}}).status(),
             Code::kInvalidArgument, {"'ema.b'", "'model.b'"});
}

TEST_CASE_METHOD(OnDisk, "Read takes chosen keys") {
  Given(Map{{"a", Map{{"x", 1}, {"y", 2}}}, {"ab", 3}, {"list", List{Of({1}), 5}}});
  CHECK(Ok(Read(path, {.keys = {"a"}})) == Map{{"a", Map{{"x", 1}, {"y", 2}}}});
  CHECK(Ok(Read(path, {.keys = {"list.1", "a.y"}})) ==
        Map{{"a", Map{{"y", 2}}}, {"list", Map{{1, 5}}}});
  CheckError(Read(path, {.keys = {"b"}}).status(), Code::kFailedPrecondition, {"'b'"});
}

TEST_CASE_METHOD(OnDisk, "variables are saved and set") {
  int step = 300;
  double rate = 0.5;
  uint64_t seed = UINT64_MAX;
  State state = Map{{"step", Ref(step)}, {"rate", Ref(rate)}, {"seed", Ref(seed)}};
  Given(state);
  step = 0;
  rate = 0;
  seed = 0;
  RequireOk(Load(state, path).status());
  CHECK((step == 300 && rate == 0.5 && seed == UINT64_MAX));
  uint8_t small = 0;
  State narrow = Map{{"step", Ref(small)}};
  CheckError(Load(narrow, path).status(), Code::kFailedPrecondition, {"'step'", "300"});
}

TEST_CASE_METHOD(OnDisk, "an empty state is a checkpoint") {
  Given(Map());
  State state = Map();
  RequireOk(Load(state, path).status());
  CHECK(Ok(Read(path)) == Map());
}

TEST_CASE_METHOD(OnDisk, "what cannot be saved or filled is refused by key") {
  CheckError(Save(List{1}, path).status(), Code::kInvalidArgument, {"must be a map"});
  CheckError(Save(Map{{"n", BigInt{"1e9"}}}, path).status(), Code::kInvalidArgument, {"'n'"});
  CheckError(Save(Map{{"p", PerRank(PerRank(1), 0)}}, path).status(), Code::kInvalidArgument,
             {"'p'"});
  State lists = 1;
  State maps = 1;
  for (size_t depth = 0; depth < kMaxDepth; ++depth) {
    lists = List{lists};
    maps = Map{{"m", maps}};
  }
  maps["deep"] = lists;
  Given(maps);
  CHECK(Ok(Read(path)) == maps);
  CheckError(Save(Map{{"m", maps}}, root / "d").status(), Code::kInvalidArgument, {"nested"});
  CheckError(Save(Map{{"l", List{lists}}}, root / "d").status(), Code::kInvalidArgument,
             {"'l'", "nested"});

  State expanded = Map{{"w", Strided(Zeros({1}), {2}, {0})}};
  CheckError(Load(expanded, path).status(), Code::kInvalidArgument, {"'w'", "share memory"});
}

}  // namespace
}  // namespace shardkeep::testing

// Tests the adapters for LibTorch's modules, optimizers, schedulers and generators, and the
// handling of unusual tensors.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim.h>
#include <torch/utils.h>

// LibTorch defines a CHECK macro too, and the tests need Catch2's.
#undef CHECK

#include <catch2/generators/catch_generators.hpp>

#include "shardkeep/base/status.h"
#include "support/gate.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

namespace optim = torch::optim;
using Groups = std::vector<optim::OptimizerParamGroup>;

struct Net : torch::nn::Module {
  explicit Net(uint64_t seed) {
    torch::manual_seed(seed);
    first->reset_parameters();
    second->reset_parameters();
  }

  torch::Tensor Loss() {
    return second(norm(first(torch::arange(12.0).view({4, 3}).sin()))).square().sum();
  }

  void Step(optim::Optimizer& optimizer, int count = 1) {
    for (int i = 0; i < count; ++i) {
      optimizer.step([&] {
        zero_grad();
        const torch::AutoGradMode grad(true);
        torch::Tensor loss = Loss();
        loss.backward();
        return loss;
      });
    }
  }

  bool Equals(const Net& other) const {
    return std::ranges::equal(parameters(), other.parameters(), torch::equal) &&
           std::ranges::equal(buffers(), other.buffers(), torch::equal);
  }

  State With(optim::Optimizer& optimizer) {
    return Map{{"model", shardkeep::Module(*this)}, {"optimizer", Optimizer(optimizer, *this)}};
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(3, 5));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(5));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(5, 2));
};

// Checks that an optimizer of type `Kind` resumes bit for bit. The optimizer that loads starts with
// other settings and, except for LBFGS, with its parameters in the opposite order.
template <typename Kind, typename Options>
void CheckResumes(const Options& options) {
  for (const int steps : {0, 2}) {
    CAPTURE(typeid(Kind).name(), steps);
    const TempFolder root;
    Net saved(1);
    Net unsaved(1);
    Kind original(saved.parameters(), options);
    Kind control(unsaved.parameters(), options);
    saved.Step(original, steps);
    RequireOk(Save(saved.With(original), root / "c").status());
    saved.Step(original, 2);
    unsaved.Step(control, steps + 2);
    CHECK(saved.Equals(unsaved));

    for (const int earlier_steps : {0, 1}) {
      Net resumed(2);
      std::vector<torch::Tensor> parameters = resumed.parameters();
      // The order in which LBFGS adds up its dot products changes their last bits.
      if (!std::is_same_v<Kind, optim::LBFGS>) std::ranges::reverse(parameters);
      Kind fresh(parameters, Options(0.5));
      resumed.Step(fresh, earlier_steps);
      State state = resumed.With(fresh);
      RequireOk(Load(state, root / "c").status());
      resumed.Step(fresh, 2);
      CHECK(resumed.Equals(saved));
    }
  }
}

TEST_CASE("every optimizer resumes bit for bit, and saving does not disturb it") {
  CheckResumes<optim::Adagrad>(
      optim::AdagradOptions(0.1).lr_decay(0.1).initial_accumulator_value(1));
  CheckResumes<optim::Adam>(optim::AdamOptions(0.1).betas({0.5, 0.7}).amsgrad(true));
  CheckResumes<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.3).eps(0.1));
  CheckResumes<optim::RMSprop>(optim::RMSpropOptions(0.1).momentum(0.5).centered(true).alpha(0.5));
  CheckResumes<optim::SGD>(optim::SGDOptions(0.01).momentum(0.5).nesterov(true));
  CheckResumes<optim::SGD>(optim::SGDOptions(0.01));
  CheckResumes<optim::LBFGS>(optim::LBFGSOptions(0.05).max_iter(3).history_size(4).max_eval(5));
  CheckResumes<optim::LBFGS>(optim::LBFGSOptions(0.5).max_iter(2).line_search_fn("strong_wolfe"));
}

TEST_CASE("an optimizer takes Python's layout, and keeps state that is dropped") {
  const bool by_position = GENERATE(false, true);
  Net saved(1);
  optim::Adam original(saved.parameters(), optim::AdamOptions(0.1));
  saved.Step(original, 2);
  State full = Ok(Gather(saved.With(original)));
  State ours = full["optimizer"];
  State group = ours["settings"]["first.weight"];
  List members;
  full["optimizer"] = Map();
  for (const std::string& name : saved.named_parameters().keys()) {
    const int64_t position = std::ssize(members.items);
    members.items.push_back(by_position ? State(position) : State(name));
    full["optimizer"]["state"][by_position ? Key(position) : Key(name)] = ours["state"][name];
  }
  group["params"] = members;
  full["optimizer"]["param_groups"] = List{group};

  Net resumed(2);
  optim::Adam fresh(resumed.parameters(), optim::AdamOptions(0.5));
  State state = resumed.With(fresh);
  RequireOk(Scatter(state, full).status());
  RequireOk(Scatter(state, full, {.drop = {"optimizer.state"}}).status());
  saved.Step(original, 2);
  resumed.Step(fresh, 2);
  CHECK(resumed.Equals(saved));
}

TEST_CASE("a tied parameter's optimizer state loads from under each of its names, or from one") {
  const TempFolder root;
  const bool under_both = GENERATE(true, false);
  Net saved(1);
  Net resumed(2);
  const auto own = [](Net& net) {
    std::vector<torch::Tensor> parameters = net.parameters();
    net.register_parameter("tied", net.second->weight);
    return parameters;
  };
  optim::Adam original(own(saved), optim::AdamOptions(0.1));
  optim::Adam fresh(own(resumed), optim::AdamOptions(0.5));
  saved.Step(original, 2);
  State full = Ok(Gather(saved.With(original)));
  for (const char* part : {"state", "settings"}) {
    State renamed = Map();
    for (const auto& [name, value] : *full["optimizer"][part].As<Map>()) {
      if (name == "tied") renamed["second.weight"] = value;
      if (name != "tied" || under_both) renamed[name] = value;
    }
    REQUIRE(renamed.Find({"second.weight"}) != nullptr);
    full["optimizer"][part] = renamed;
  }
  RequireOk(Save(full, root / "c").status());

  State state = resumed.With(fresh);
  CHECK(Ok(Load(state, root / "c")).unexpected.empty());
  saved.Step(original, 2);
  resumed.Step(fresh, 2);
  CHECK(resumed.Equals(saved));
}

TEST_CASE("a module's buffers may differ between ranks, and its parameters may not") {
  const TempFolder root;
  for (const bool in_buffer : {true, false}) {
    const auto make = [&](torch::nn::Module& module, int rank) {
      module.register_buffer("level", torch::full({1}, in_buffer ? 1.0 + rank : 1.0));
      module.register_parameter("w", torch::full({1}, in_buffer ? 1.0 : 1.0 + rank));
      return Map{{"model", Module(module)}};
    };
    std::array<torch::nn::Module, 3> modules;
    RequireOk(Job(2).Save(root / "c", [&](int rank) { return make(modules[rank], rank); },
                          {.overwrite = true}));
    const absl::Status status =
        Job(1).Load(root / "c", [&](int /*rank*/) { return make(modules[2], 2); });
    if (in_buffer) {
      RequireOk(status);
      CHECK(modules[2].buffers()[0].item<float>() == 1);
    } else {
      CheckError(status, Code::kFailedPrecondition, {"'model.w'", "on_differing"});
    }
  }
}

TEST_CASE("LBFGS resumes with a parameter that it lists twice") {
  const TempFolder root;
  Net saved(1);
  Net resumed(2);
  for (Net* net : {&saved, &resumed}) net->register_parameter("tied", net->second->weight);
  const auto options = optim::LBFGSOptions(0.05).max_iter(3);
  optim::LBFGS original(saved.parameters(), options);
  optim::LBFGS fresh(resumed.parameters(), options);
  saved.Step(original, 2);
  RequireOk(Save(saved.With(original), root / "c").status());
  State state = resumed.With(fresh);
  RequireOk(Load(state, root / "c").status());
  saved.Step(original);
  resumed.Step(fresh);
  CHECK(resumed.Equals(saved));
}

TEST_CASE("a partly stepped optimizer with an empty group gets exactly what was saved") {
  const TempFolder root;
  const auto groups = [](Net& net, double rate) {
    Groups all;
    all.emplace_back(net.first->parameters(), std::make_unique<optim::AdamOptions>(rate));
    all.emplace_back(std::vector<torch::Tensor>(), std::make_unique<optim::AdamOptions>(2 * rate));
    all.emplace_back(net.second->parameters(), std::make_unique<optim::AdamOptions>(3 * rate));
    return all;
  };
  Net net(1);
  optim::Adam adam(groups(net, 0.25));
  for (const torch::Tensor& parameter : net.first->parameters()) parameter.set_requires_grad(false);
  net.Step(adam);
  RequireOk(Save(net.With(adam), root / "a").status());

  Net other(2);
  optim::Adam stepped(groups(other, 0.5));
  other.Step(stepped, 2);
  State state = other.With(stepped);
  RequireOk(Load(state, root / "a").status());
  CHECK(stepped.state().size() == 2);
  CHECK(stepped.param_groups()[1].options().get_lr() == 0.5);
  RequireOk(Save(state, root / "b").status());
  CHECK(Ok(Diff(root / "a", root / "b")).differences.empty());

  optim::Adam merged(std::vector{other.first->weight, other.second->weight});
  State regrouped = other.With(merged);
  CheckError(Load(regrouped, root / "a", {.strict = false}).status(), Code::kFailedPrecondition,
             {"'first.weight'", "'second.weight'", "share a group"});
}

TEST_CASE("state of another optimizer or shape is refused, or left out whole") {
  const TempFolder root;
  Net net(1);
  optim::AdamW adam(net.parameters());
  net.Step(adam);
  RequireOk(Save(net.With(adam), root / "c").status());

  optim::RMSprop other(net.parameters());
  State wrong = net.With(other);
  CheckError(Load(wrong, root / "c").status(), Code::kFailedPrecondition, {"alpha", "exp_avg"});

  Net wider(2);
  wider.second->bias.set_data(torch::zeros({3}));
  optim::AdamW fresh(wider.parameters());
  State state = wider.With(fresh);
  CheckError(Load(state, root / "c").status(), Code::kFailedPrecondition,
             {"second.bias", "[2]", "[3]"});
  CHECK(fresh.state().empty());
  CHECK(Ok(Load(state, root / "c", {.strict = false})).mismatched.size() == 3);
  CHECK(fresh.state().size() == adam.state().size() - 1);

  CheckError(Save(wider.With(adam), root / "d").status(), Code::kInvalidArgument,
             {"'optimizer'", "no parameter of the module"});
  const Shardings misspelt = {{"frist.bias", Rows({5}, 1)}};
  for (const State& adapter : {Module(net, misspelt), Optimizer(adam, net, misspelt)}) {
    CheckError(Save(adapter, root / "d").status(), Code::kInvalidArgument, {"'frist.bias'"});
  }
}

TEST_CASE("a sharded optimizer loads into a fresh one on other ranks") {
  const TempFolder root;
  const auto run = [&](int ranks, bool first) {
    Job job(ranks);
    RequireOk(job.Run([&](int rank) {
      const Sharding sharding = Sharding::OnMesh({2, 5}, Mesh::Line(ranks), {Shard(first ? 0 : 1)});
      torch::nn::Module module;
      const torch::Tensor weight = module.register_parameter("w", Counting(sharding, rank).local());
      optim::AdamW adam(module.parameters());
      State state = Map{{"optimizer", Optimizer(adam, module, {{"w", sharding}})}};
      weight.mutable_grad() = weight.detach().clone();
      if (first) adam.step();
      const absl::Status loaded = first ? absl::OkStatus() : job.LoadOn(rank, state, root / "a");
      return loaded.ok() ? job.SaveOn(rank, state, root / (first ? "a" : "b")) : loaded;
    }));
  };
  run(3, true);
  run(2, false);
  const DiffReport report = Ok(Diff(root / "a", root / "b"));
  CHECK((report.compared == 8 && report.differences.empty()));
}

TEST_CASE("a gathered model and optimizer scatter into fresh ones, by name") {
  const TempFolder root;
  State full;
  const auto run = [&](int ranks, bool first) {
    Job job(ranks);
    RequireOk(job.Run([&](int rank) -> absl::Status {
      const Sharding sharding = Sharding::OnMesh({2, 5}, Mesh::Line(ranks), {Shard(first ? 0 : 1)});
      torch::nn::Module module;
      // The two parameters are in another order the second time.
      for (const std::string name : {first ? "a" : "b", first ? "b" : "a"}) {
        const double base = !first ? 0 : name == "a" ? 10 : -10;
        const auto weight = module.register_parameter(name, Counting(sharding, rank, base).local());
        if (first) weight.mutable_grad() = weight.detach().clone();
      }
      optim::AdamW adam(module.parameters(), optim::AdamWOptions(first ? 0.5 : 0.1));
      const Shardings shardings = {{"a", sharding}, {"b", sharding}};
      State state = Map{{"model", shardkeep::Module(module, shardings)},
                        {"optimizer", Optimizer(adam, module, shardings)}};
      if (first) {
        adam.step();
        SK_ASSIGN_OR_RETURN(State gathered, Gather(state, {.comm = job.comm(rank)}));
        if (rank == 0) full = std::move(gathered);
      } else {
        SK_RETURN_IF_ERROR(
            Scatter(state, rank == 0 ? full : State(), {.comm = job.comm(rank)}).status());
      }
      return job.SaveOn(rank, state, root / (first ? "a" : "b"));
    }));
  };
  run(3, true);
  CHECK(full["optimizer"]["state"]["a"]["exp_avg"].tensor().sizes() == at::IntArrayRef{2, 5});
  run(2, false);
  const DiffReport report = Ok(Diff(root / "a", root / "b"));
  CHECK((report.compared == 18 && report.differences.empty()));
}

TEST_CASE("the generator repeats its draw") {
  const TempFolder root;
  State state = Map{{"rng", RngState()}};
  RequireOk(Save(state, root / "c").status());
  const torch::Tensor draw = torch::rand({4});
  RequireOk(Load(state, root / "c").status());
  CHECK(torch::rand({4}).equal(draw));
}

TEST_CASE("a GPU's generator does not keep the CPU's from loading") {
  if (at::hasCUDA()) SKIP("this is about a machine without a GPU");
  const TempFolder root;
  State full = Ok(Gather(Map{{"rng", RngState()}}));
  State own = full["rng"].As<PerRank>()->all()[0];
  own["torch_cuda"] = Bytes{std::string(16, '\1')};
  RequireOk(Save(Map{{"rng", PerRank(own)}}, root / "c").status());
  const torch::Tensor draw = torch::rand({4});
  State state = Map{{"rng", RngState()}};
  RequireOk(Load(state, root / "c").status());
  CHECK(torch::rand({4}).equal(draw));
}

TEST_CASE("a deferred save sees a step that comes too early, also one that bypasses the counter") {
  const TempFolder root;
  const auto save = [&](const std::string& name, Net& net, optim::Optimizer& optimizer,
                        bool waits) {
    Gate gate("stat");
    const SaveHandle handle =
        Ok(SaveAsync(net.With(optimizer), gate.Before(root / name),
                     {.deferred = true, .run = {.on_warning = [](const std::string&) {}}}));
    // The forward pass changes the batch norm's statistics, which the optimizer does not own.
    net.Loss().backward();
    if (!waits) optimizer.step();
    gate.Open();
    handle.WaitStaged();
    optimizer.step();
    return handle.Result().status();
  };
  Net net(1);
  optim::AdamW adam(net.parameters());
  optim::SGD plain(net.parameters(), 0.1);
  net.Step(adam);
  RequireOk(Save(net.With(adam), root / "before").status());
  RequireOk(save("deferred", net, adam, true));
  CHECK(Ok(Diff(root / "before", root / "deferred")).differences.empty());
  CheckError(save("early", net, adam, false), Code::kFailedPrecondition, {"WaitStaged"});
  CheckError(save("early", net, plain, false), Code::kFailedPrecondition, {"WaitStaged"});
}

TEST_CASE(
    "a scheduler without its optimizer sets the rate of its step, and the run goes on there") {
  const TempFolder root;
  struct Trainer {
    void Step() {
      net.Step(adam);
      scheduler.step();
    }
    double rate() { return adam.param_groups()[0].options().get_lr(); }

    Net net{1};
    optim::Adam adam{net.parameters(), 0.5};
    optim::StepLR scheduler{adam, 2, 0.5};
    State state = Map{{"model", Module(net)},
                      {"optimizer", Optimizer(adam, net)},
                      {"scheduler", Scheduler(scheduler, adam)}};
  };
  Trainer original;
  for (int step = 0; step < 5; ++step) original.Step();
  Ok(Ok(Checkpointer::Open(root / "a", {.quiet = true})).Save(original.state, 5));

  const auto start = [&](Trainer& trainer, const std::vector<std::string>& parts) {
    Checkpointer run = Ok(Checkpointer::Open(root / "b", {.quiet = true}));
    return Ok(run.Resume(trainer.state, {.initial = root / "a", .initial_rules = {.parts = parts}}))
        .step;
  };
  Trainer weights;
  CHECK(start(weights, {"model"}) == 0);
  CHECK(weights.rate() == 0.5);
  Trainer scheduled;
  CHECK(start(scheduled, {"model", "scheduler"}) == 5);
  CHECK(scheduled.adam.state().empty());
  CHECK(scheduled.net.Equals(original.net));
  CHECK(scheduled.rate() == 0.125);
  for (int step = 0; step < 4; ++step) {
    original.Step();
    scheduled.Step();
    CHECK(scheduled.rate() == original.rate());
  }
}

TEST_CASE("an optimizer's moments grow with a vocabulary, and load without its settings") {
  const TempFolder root;
  torch::nn::Linear small(2, 3);
  optim::Adam before(small->parameters(), 0.5);
  small(torch::ones({1, 2})).sum().backward();
  before.step();
  RequireOk(Save(Map{{"optimizer", Optimizer(before, *small)}}, root / "c").status());

  torch::nn::Linear grown(2, 5000);
  optim::Adam after(grown->parameters(), 0.25);
  State state = Map{{"optimizer", Optimizer(after, *grown)}};
  RequireOk(
      Load(state, root / "c", {.drop = {"optimizer.settings"}, .resize = {"optimizer"}}).status());
  CHECK(after.param_groups()[0].options().get_lr() == 0.25);
  const auto moment = [](optim::Adam& adam, const torch::Tensor& parameter) {
    return dynamic_cast<optim::AdamParamState&>(*adam.state().at(parameter.unsafeGetTensorImpl()))
        .exp_avg();
  };
  CHECK(moment(after, grown->weight)
            .equal(torch::cat({moment(before, small->weight), torch::zeros({4997, 2})})));
}

TEST_CASE("lazy views are saved by value, and tensors without plain memory are refused") {
  const TempFolder root;
  const torch::Tensor complex = torch::randn({3}, torch::kComplexFloat);
  RequireOk(Save(Map{{"w", complex}, {"conj", complex.conj()}}, root / "c").status());
  CHECK(Ok(Read(root / "c"))["conj"].tensor().equal(complex.conj()));

  const torch::Tensor freed = torch::ones({4});
  freed.storage().set_nbytes(0);
  const auto save = [&](const torch::Tensor& tensor) {
    return Save(Map{{"w", tensor}}, root / "d").status();
  };
  CheckError(save(freed), Code::kInvalidArgument, {"'w'", "freed"});
  CheckError(save(torch::Tensor()), Code::kInvalidArgument, {"'w'", "undefined"});
  CheckError(save(torch::empty({2}, torch::kMeta)), Code::kInvalidArgument, {"'w'", "meta"});
  CheckError(save(torch::ones({2}).to_sparse()), Code::kUnimplemented, {"'w'", "sparse"});
}

TEST_CASE("a load tells autograd that the tensor changed") {
  const TempFolder root;
  const torch::Tensor weight = torch::ones({2}, torch::requires_grad());
  State state = Map{{"w", weight}};
  const torch::Tensor loss = weight.square().sum();
  RequireOk(Save(state, root / "c").status());
  CHECK_NOTHROW(loss.backward({}, /*retain_graph=*/true));
  RequireOk(Load(state, root / "c").status());
  CHECK_THROWS(loss.backward());
}

}  // namespace
}  // namespace shardkeep::testing

// Tests loads from the files that LibTorch's own torch::save and torch::pickle_save write.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim.h>
#include <torch/serialize.h>
#include <torch/utils.h>

// LibTorch defines a CHECK macro too, and the tests need Catch2's.
#undef CHECK

#include "support/job.h"

namespace shardkeep::testing {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

nn::Sequential Network(uint64_t seed) {
  torch::manual_seed(seed);
  return nn::Sequential(nn::Linear(nn::LinearOptions(3, 5).bias(false)), nn::BatchNorm1d(5),
                        nn::Linear(5, 2));
}

void Train(nn::Sequential& network, optim::Optimizer& optimizer) {
  for (int i = 0; i < 2; ++i) {
    optimizer.step([&] {
      network->zero_grad();
      const torch::AutoGradMode grad(true);
      torch::Tensor loss = network->forward(torch::arange(12.0).view({4, 3}).sin()).square().sum();
      loss.backward();
      return loss;
    });
  }
}

bool AreEqual(const nn::Sequential& a, const nn::Sequential& b) {
  return std::ranges::equal(a->parameters(), b->parameters(), torch::equal) &&
         std::ranges::equal(a->buffers(), b->buffers(), torch::equal);
}

// Returns an optimizer with two groups, of which the second has its own learning rate.
template <typename Kind, typename Options>
Kind InGroups(nn::Sequential& network, const Options& options) {
  const std::vector<torch::Tensor> all = network->parameters();
  std::vector<optim::OptimizerParamGroup> groups;
  groups.emplace_back(std::vector(all.begin() + 2, all.end()));
  groups.emplace_back(std::vector(all.begin(), all.begin() + 2),
                      std::make_unique<Options>(Options(options).lr(options.lr() / 2)));
  return Kind(groups, options);
}

template <typename Kind, typename Options>
void CheckGoesOn(const Options& options) {
  CAPTURE(typeid(Kind).name());
  const TempFolder root;
  nn::Sequential saved = Network(1);
  Kind original = InGroups<Kind>(saved, options);
  Train(saved, original);
  torch::save(saved, root / "model.pt");
  torch::save(original, root / "optimizer.pt");
  Train(saved, original);

  nn::Sequential resumed = Network(2);
  Kind fresh = InGroups<Kind>(resumed, Options(0.5));
  State state = Map{{"model", Module(*resumed)}, {"optimizer", Optimizer(fresh, *resumed)}};
  RequireOk(Load(state, root / "").status());
  Train(resumed, fresh);
  CHECK(AreEqual(resumed, saved));
}

TEST_CASE("a module loads from its own torch::save file") {
  const TempFolder root;
  const nn::Sequential saved = Network(1);
  torch::save(saved, root / "net.pt");
  nn::Sequential loaded = Network(2);
  State state = Module(*loaded);
  CHECK(Ok(Load(state, root / "net.pt")).unexpected.empty());
  CHECK(AreEqual(loaded, saved));
  CHECK(Ok(Verify(root / "net.pt")).damage.empty());
}

TEST_CASE("training goes on bit for bit from the torch::save files of a module and an optimizer") {
  CheckGoesOn<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1));
  CheckGoesOn<optim::Adam>(optim::AdamOptions(0.1).betas({0.5, 0.7}).amsgrad(true));
  CheckGoesOn<optim::AdamW>(optim::AdamWOptions(0.1).weight_decay(0.3).eps(0.1));
  CheckGoesOn<optim::RMSprop>(optim::RMSpropOptions(0.1).momentum(0.5).centered(true));
  CheckGoesOn<optim::SGD>(optim::SGDOptions(0.01).momentum(0.5).nesterov(true));
  CheckGoesOn<optim::SGD>(optim::SGDOptions(0.01));
}

TEST_CASE("the torch::save file of an LBFGS is read, and a load refuses its flat history") {
  const TempFolder root;
  nn::Sequential network = Network(1);
  optim::LBFGS optimizer(network->parameters(), optim::LBFGSOptions(0.05).history_size(1));
  Train(network, optimizer);
  torch::save(optimizer, root / "lbfgs.pt");
  CHECK(Ok(Read(root / "lbfgs.pt"))["state"][0]["old_dirs"].items()->size() == 1);
  State state = Optimizer(optimizer, *network);
  CHECK(absl::IsFailedPrecondition(Load(state, root / "lbfgs.pt").status()));
}

TEST_CASE("an OutputArchive with a module, an optimizer and a counter loads") {
  const TempFolder root;
  nn::Sequential saved = Network(1);
  optim::Adam original(saved->parameters(), 0.1);
  Train(saved, original);
  torch::serialize::OutputArchive whole;
  torch::serialize::OutputArchive model;
  torch::serialize::OutputArchive optimizer;
  saved->save(model);
  original.save(optimizer);
  whole.write("model", model);
  whole.write("optim", optimizer);
  whole.write("step", c10::IValue(int64_t{2}));
  whole.save_to(root / "all.pt");
  Train(saved, original);

  nn::Sequential resumed = Network(2);
  optim::Adam fresh(resumed->parameters(), 0.5);
  State state =
      Map{{"model", Module(*resumed)}, {"optim", Optimizer(fresh, *resumed)}, {"step", 0}};
  RequireOk(Load(state, root / "all.pt").status());
  CHECK(state["step"] == State(2));
  Train(resumed, fresh);
  CHECK(AreEqual(resumed, saved));
}

TEST_CASE("torch::save numbers a tensor, and the tensors of a vector") {
  const TempFolder root;
  const torch::Tensor turned = torch::arange(6.0).view({2, 3}).t();
  torch::save(turned, root / "one.pt");
  CHECK(torch::equal(Ok(Read(root / "one.pt"))["0"].tensor(), turned));

  const std::vector<torch::Tensor> tensors = {turned.to(torch::kBFloat16), torch::tensor(7),
                                              turned.to(torch::kFloat8_e5m2)};
  torch::save(tensors, root / "many.pt");
  State read = Ok(Read(root / "many.pt"));
  for (size_t i = 0; i < tensors.size(); ++i) {
    const torch::Tensor own = read[std::to_string(i)].tensor();
    CHECK(own.dtype() == tensors[i].dtype());
    CHECK(torch::equal(own.to(torch::kDouble), tensors[i].to(torch::kDouble)));
  }
}

TEST_CASE("what pickle_save writes is read with its lists and dicts") {
  const TempFolder root;
  const auto round_trip = [&](const c10::IValue& value) {
    const std::vector<char> bytes = torch::pickle_save(value);
    WriteContents(root / "value.pt", {bytes.begin(), bytes.end()});
    return Ok(Read(root / "value.pt"));
  };
  const torch::Tensor weight = torch::arange(4.0);
  CHECK(torch::equal(round_trip(weight)["tensor"].tensor(), weight));

  c10::Dict<std::string, torch::Tensor> weights;
  weights.insert("fc.weight", weight);
  c10::impl::GenericDict all(c10::StringType::get(), c10::AnyType::get());
  all.insert("model", weights);
  all.insert("moments", std::vector<torch::Tensor>{weight * 2});
  all.insert("sizes", std::vector<int64_t>{3, 4});
  all.insert("rates", std::vector<double>{0.5});
  all.insert("names", c10::List<std::string>({"a"}));
  all.insert("pair", c10::ivalue::Tuple::create(1, true));
  State read = round_trip(all);
  CHECK(torch::equal(read["model"]["fc.weight"].tensor(), weight));
  CHECK(torch::equal(read["moments"].items()->at(0).tensor(), weight * 2));
  CHECK(read["sizes"] == State(List{3, 4}));
  CHECK(read["rates"] == State(List{0.5}));
  CHECK(read["names"] == State(List{"a"}));
  CHECK(read["pair"] == State(Tuple{1, true}));
}

}  // namespace
}  // namespace shardkeep::testing

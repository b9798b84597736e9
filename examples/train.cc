// Trains a transformer whose parameters and AdamW state are sharded by rows over the ranks.
//
//   mpirun -n 4 shardkeep_train [--device cpu|cuda] CHECKPOINT STEPS TEXT...
//
// It resumes from CHECKPOINT if there is one, on any number of ranks, trains up to step STEPS, and
// saves there.
#include <mpi.h>
#include <shardkeep/shardkeep.h>
#include <torch/cuda.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <iterator>
#include <random>

#include "model.h"

namespace sk = shardkeep;

namespace {

constexpr int64_t kBatch = 12;

struct World {
  int rank = 0;
  int size = 1;
  torch::Device device = torch::kCPU;

  // This rank's rows, cut as sk::Shard(0) cuts them.
  torch::Tensor Rows(const torch::Tensor& whole) const {
    const sk::Range rows = sk::Chunk(whole.size(0), size, rank);
    return whole.slice(0, rows.start, rows.stop);
  }

  // Through the host, so that any MPI will do.
  static void Sum(const torch::Tensor& tensor) {
    const torch::Tensor sum = tensor.detach().cpu();
    MPI_Allreduce(MPI_IN_PLACE, sum.data_ptr(), static_cast<int>(sum.numel()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
    if (!tensor.is_cpu()) tensor.detach().copy_(sum);
  }
};

// The ranks of a machine take its GPUs in turn.
torch::Device DeviceFor(int rank, const std::string& kind) {
  if (kind == "cpu") return torch::kCPU;
  if (kind != "cuda") throw std::runtime_error("the device must be cpu or cuda");
  if (!torch::cuda::is_available()) throw std::runtime_error("LibTorch sees no GPU");
  return {torch::kCUDA, static_cast<torch::DeviceIndex>(rank % torch::cuda::device_count())};
}

torch::Tensor ReadText(const std::vector<std::string>& paths) {
  std::vector<uint8_t> text;
  for (const std::string& path : paths) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot read " + path);
    text.insert(text.end(), std::istreambuf_iterator(file), {});
  }
  if (std::ssize(text) <= kContext) throw std::runtime_error("the text is too short");
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kUInt8).to(torch::kLong);
}

// The batch depends on the step alone, so that any number of ranks sees the same data.
torch::Tensor Batch(const torch::Tensor& text, int64_t step) {
  std::mt19937_64 random(step);
  std::vector<torch::Tensor> rows(kBatch);
  for (torch::Tensor& row : rows) {
    row = text.narrow(0, static_cast<int64_t>(random() % (text.size(0) - kContext)), kContext + 1);
  }
  return torch::stack(rows);
}

// As FSDP does, in the plainest way: assemble the whole model, work out the gradients of this
// rank's part of the batch, add them up, and keep this rank's rows. Returns the loss.
float Backward(const World& world, Transformer& shards, Transformer& whole,
               const torch::Tensor& batch) {
  const std::vector<torch::Tensor> mine = shards.parameters();
  const std::vector<torch::Tensor> all = whole.parameters();
  for (size_t i = 0; i < all.size(); ++i) {
    world.Rows(all[i].detach().zero_()).copy_(mine[i].detach());
    World::Sum(all[i]);
    all[i].mutable_grad() = torch::zeros_like(all[i]);
  }
  torch::Tensor loss = torch::zeros({}, world.device);
  if (const torch::Tensor rows = world.Rows(batch); rows.size(0) > 0) {
    const torch::Tensor scores = whole.Forward(rows.narrow(1, 0, kContext)).log_softmax(2);
    loss = -scores.gather(2, rows.narrow(1, 1, kContext).unsqueeze(2)).sum() / (kBatch * kContext);
    loss.backward();
  }
  for (size_t i = 0; i < all.size(); ++i) {
    World::Sum(all[i].grad());
    mine[i].mutable_grad() = world.Rows(all[i].grad());
  }
  World::Sum(loss);
  return loss.item<float>();
}

absl::Status Train(const World& world, const std::string& path, int64_t steps,
                   const torch::Tensor& text) {
  torch::manual_seed(0);
  Transformer model;
  Transformer whole;
  model.to(world.device);
  whole.to(world.device);

  // Keep only this rank's rows of each parameter, and say which part of the whole they are.
  const sk::Mesh mesh = sk::Mesh::Line(world.size);
  sk::Shardings shardings;
  for (const auto& item : model.named_parameters()) {
    const sk::Dims shape(item->sizes().begin(), item->sizes().end());
    shardings.emplace(item.key(), sk::Sharding::OnMesh(shape, mesh, {sk::Shard(0)}));
    item->set_data(world.Rows(item->detach()).clone());
  }
  torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(3e-3));

  int64_t step = 0;
  sk::State state = sk::Map{{"model", sk::Module(model, shardings)},
                            {"optimizer", sk::Optimizer(optimizer, model, shardings)},
                            {"step", sk::Ref(step)}};
  absl::Status resumed = sk::Load(state, path).status();
  if (!resumed.ok() && !absl::IsNotFound(resumed)) return resumed;
  if (world.rank == 0) {
    std::cout << (resumed.ok() ? "resumed" : "starting") << " at step " << step << " on "
              << world.size << " ranks\n";
  }

  while (step < steps) {
    const float loss = Backward(world, model, whole, Batch(text, ++step).to(world.device));
    optimizer.step();
    if (world.rank == 0) std::printf("step %4d  loss %.9g\n", static_cast<int>(step), loss);
  }
  return sk::Save(state, path, {.overwrite = true}).status();
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  World world;
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  absl::Status status;
  try {
    std::vector<std::string> words(argv + 1, argv + argc);
    if (const auto flag = std::ranges::find(words, "--device"); words.end() - flag >= 2) {
      world.device = DeviceFor(world.rank, flag[1]);
      words.erase(flag, flag + 2);
    }
    int64_t steps = 0;
    if (words.size() < 3 || !absl::SimpleAtoi(words[1], &steps)) {
      throw std::runtime_error(
          "usage: shardkeep_train [--device cpu|cuda] CHECKPOINT STEPS TEXT...");
    }
    const c10::DeviceGuard current(world.device);
    torch::set_num_threads(1);
    status = Train(world, words[0], steps, ReadText({words.begin() + 2, words.end()}));
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  // Shardkeep's errors are the same on every rank, so all stop together.
  if (!status.ok() && world.rank == 0) std::cerr << status.message() << "\n";
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}

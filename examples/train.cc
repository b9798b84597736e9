// An example of a C++ trainer that uses Shardkeep. Trains a transformer whose parameters and AdamW
// state are sharded by rows over the ranks.
//
//   mpirun -n 4 shardkeep_train [OPTION]... RUN STEPS TEXT...
//
// The program resumes from the newest checkpoint in the folder RUN, on any number of ranks, and
// trains up to step STEPS, saving in the background. On SIGUSR1 it saves and stops. arguments.h has
// the options.
#include <mpi.h>
#include <shardkeep/shardkeep.h>
#include <shardkeep/storage/posix_store.h>
#include <torch/cuda.h>
#include <torch/optim/adamw.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/utils.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <iterator>

#include "absl/strings/str_format.h"
#include "arguments.h"
#include "loader.h"
#include "model.h"

namespace sk = shardkeep;

namespace {

struct World {
  int rank = 0;
  int size = 1;
  torch::Device device = torch::kCPU;

  // Returns this rank's rows of `whole`, cut as sk::Shard(0) cuts them.
  torch::Tensor Rows(const torch::Tensor& whole) const {
    const sk::Range rows = sk::Chunk(whole.size(0), size, rank);
    return whole.slice(0, rows.start, rows.stop);
  }

  // Sums `tensor` over all ranks, in place. The sum goes through host memory, so MPI need not
  // support CUDA.
  static void Sum(const torch::Tensor& tensor) {
    const torch::Tensor sum = tensor.detach().cpu();
    MPI_Allreduce(MPI_IN_PLACE, sum.data_ptr(), static_cast<int>(sum.numel()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
    if (!tensor.is_cpu()) tensor.detach().copy_(sum);
  }
};

// Returns the device for `rank`. The ranks of a machine take its GPUs in turn.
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

// Runs a forward and backward pass as FSDP does, in the plainest way: assemble the whole model,
// work out the gradients of this rank's part of the batch, add them up, and keep this rank's rows.
// Returns the loss.
float Backward(const World& world, Transformer& shards, Transformer& whole,
               const torch::Tensor& batch, double dropout) {
  const std::vector<torch::Tensor> mine = shards.parameters();
  const std::vector<torch::Tensor> all = whole.parameters();
  for (size_t i = 0; i < all.size(); ++i) {
    world.Rows(all[i].detach().zero_()).copy_(mine[i].detach());
    World::Sum(all[i]);
    all[i].mutable_grad() = torch::zeros_like(all[i]);
  }
  torch::Tensor loss = torch::zeros({}, world.device);
  if (const torch::Tensor rows = world.Rows(batch); rows.size(0) > 0) {
    const torch::Tensor scores = whole.Forward(rows.narrow(1, 0, kContext), dropout).log_softmax(2);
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

// Returns the run folder. With --die-saving, the last rank gets a store that kills the process in
// the middle of that step's save. A real trainer would simply give the path.
sk::Location RunFolder(const World& world, const Arguments& arguments) {
  if (!arguments.die_saving || world.rank != world.size - 1) return arguments.run;
  const std::string victim = absl::StrFormat("step-%09d-", *arguments.die_saving);
  const auto die = [victim](std::string_view call, const std::string& path) {
    const bool now =
        call == "fsync" && path.ends_with(".shard") && path.find(victim) != std::string::npos;
    return now ? std::raise(SIGKILL) : 0;
  };
  return {sk::MakePosixStore({.intercept = die}), arguments.run};
}

absl::Status Train(const World& world, const Arguments& arguments) {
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
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/50, /*gamma=*/0.8);
  Loader loader{ReadText(arguments.texts)};
  // From here on each rank draws numbers of its own, for dropout.
  torch::manual_seed(1 + world.rank);

  sk::State state = sk::Map{
      {"model", sk::Module(model, shardings)},
      {"optimizer", sk::Optimizer(optimizer, model, shardings)},
      {"scheduler", sk::Scheduler(scheduler, optimizer)},
      {"loader", sk::Map{{"epoch", sk::Ref(loader.epoch)}, {"position", sk::Ref(loader.position)}}},
      {"rng", sk::RngState()}};

  sk::CheckpointerOptions options{
      .retention = {.keep_last = 2},
      .when = {.every_steps = arguments.save_every, .signals = {sk::PreemptionSignal()}},
      .deferred = true,
      .trace_file = arguments.trace,
      .durable_every = arguments.durable_every};
  if (arguments.local.empty()) {
    options.retention.keep_best = 1;
    options.retention.metric = "loss";
  } else {
    options.local = arguments.local;
  }
  auto run = sk::Checkpointer::Open(RunFolder(world, arguments), options);
  if (!run.ok()) return run.status();
  sk::ResumeOptions from{.initial_rules = {.parts = {"model"}}};
  if (!arguments.initial.empty()) from.initial = arguments.initial;
  const auto resumed = run->Resume(state, from);
  if (!resumed.ok()) return resumed.status();

  for (int64_t step = resumed->step + 1; step <= arguments.steps; ++step) {
    const float loss =
        Backward(world, model, whole, loader.Next().to(world.device), arguments.dropout);
    // A deferred save copies the parameters during the forward and backward pass. Wait for that
    // copy before the optimizer changes them.
    run->WaitStaged();
    optimizer.step();
    scheduler.step();
    if (world.rank == 0)
      std::cout << absl::StrFormat("step %4d  loss %.9g", step, loss) << '\n' << std::flush;

    const absl::StatusOr<sk::Due> due = run->IsDue(step);
    if (!due.ok()) return due.status();
    if (*due == sk::Due::kNo && step < arguments.steps) continue;
    const auto saving =
        run->Save(state, step, {.epoch = loader.epoch, .metrics = {{"loss", loss}}});
    if (!saving.ok()) return saving.status();
    if (*due == sk::Due::kSignal) break;
    if (step == arguments.die_after && run->Wait().ok()) {
      MPI_Barrier(MPI_COMM_WORLD);
      if (world.rank == world.size - 1) std::raise(SIGKILL);
    }
  }
  return run->Close();
}

}  // namespace

int main(int argc, char** argv) {
  int provided = 0;
  // Only the mirrors of a local tier need this level, since they travel on another thread.
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  World world;
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  absl::Status status;
  try {
    const Arguments arguments({argv + 1, argv + argc});
    world.device = DeviceFor(world.rank, arguments.device);
    const c10::DeviceGuard current(world.device);
    torch::set_num_threads(1);
    status = Train(world, arguments);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    MPI_Abort(MPI_COMM_WORLD, 2);
  }
  // Shardkeep's errors are the same on every rank, so all stop together.
  if (!status.ok() && world.rank == 0) std::cerr << status.message() << "\n";
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}

// The program shardkeep_test_job, which the Python tests in tests/programs and tests/soak run under
// mpirun when they need real processes. Each rank prints "rank R: " and its outcome. The commands:
//
//   reshard SRC DST DIM [MODE]  Loads SRC, sharded along DIM or the last dimension, and saves it
//   random-save FOLDER N    Saves N random states, as FOLDER/0, FOLDER/1, ...
//   random-load FOLDER N    Loads them in other layouts, and checks every element
//   random-move FOLDER N [cuda]  Moves N random states in every way, and checks every element
//   rchar PATH HOW          Saves 96 MiB by rows, or loads them in exchange mode by `columns` or
//                           `whole`, and prints how many bytes the load asked the kernel for
//   huge                    Scatters and gathers 2^32 + 1 bytes
//   budget PATH             Prints what moving 1 GiB in each way adds to the peak memory
//   stream PATH HOW         An exchange whose last rank is `frozen` or `failing`, and then another
//   zoo PATH [FILE_SIZE]    On 4 ranks, saves every kind of entry and layout
//   fill PATH BASE RANK N   Overwrites PATH with "w" = BASE + (0, 1, 2, ...). RANK is killed at its
//                           Nth system call on the store
//   fail PATH HOW           A save whose last rank is `absent`, `late`, `frozen`, `full` or `shape`
//   groups FOLDER           Even and odd ranks save at the same time, as FOLDER/0 and FOLDER/1
//   gpus                    Prints the number of GPUs
//   forgetful PATH          Saves without initialising MPI
//   repeat FOLDER           Saves 128 MiB in the background 20 times, between barriers of its own,
//                           and prints how its memory grows
//   leave PATH HOW          Exits during a background save that is `slow` or `full`
//   fork PATH               Forks a child that saves too, and exits, during a background save
//   fill-run ROOT N         Saves steps 1 to N with a Checkpointer
//   endless ROOT            Resumes, checks the values, and saves every step until it is killed
#include <atomic>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/strings/str_cat.h"
#include "programs/background.h"
#include "programs/transfers.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/mpi.h"
#include "shardkeep/shardkeep.h"
#include "shardkeep/storage/posix_store.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "support/random_state.h"
#include "support/tensors.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;

absl::Status Resave(const Arguments& arguments, int rank, int ranks) {
  SK_ASSIGN_OR_RETURN(const auto source, OpenCheckpoint(arguments.at(1)));
  const Mesh mesh = Mesh::Line(ranks);
  State state;
  for (const Entry& entry : source->catalog().entries) {
    const int dim = std::min(std::stoi(arguments.at(3)), static_cast<int>(entry.shape.size()) - 1);
    const Sharding sharding =
        Sharding::OnMesh(entry.shape, mesh, {dim < 0 ? Replicate() : Shard(dim)});
    SK_ASSIGN_OR_RETURN(state[Dotted(entry.path)], DTensor::Zeros(entry.dtype, sharding, rank));
  }
  LoadOptions options;
  for (const LoadMode mode : {LoadMode::kExchange, LoadMode::kRank0}) {
    if (arguments.back() == ToString(mode)) options.mode = mode;
  }
  SK_RETURN_IF_ERROR(Load(state, arguments[1], options).status());
  return Save(state, arguments.at(2)).status();
}

absl::Status RandomStates(const Arguments& arguments, int rank, int ranks) {
  const bool saving = arguments[0] == "random-save";
  absl::Status checked;
  for (int seed = 0; seed < std::stoi(arguments.at(2)); ++seed) {
    const std::string path = absl::StrCat(arguments[1], "/", seed);
    RandomState random(seed, saving ? 0 : 1, rank, ranks);
    if (saving) random.Fill();
    SK_RETURN_IF_ERROR(saving ? Save(random.state(), path).status()
                              : Load(random.state(), path).status());
    checked.Update(random.Check());
  }
  return checked;
}

// Returns one of four ranks' state with every kind of entry and layout. ZOO in test_format.py has
// the same values. Tensors from Counting hold 0, 1, 2, ... in float32.
State Zoo(int rank) {
  const Mesh grid({2, 2}, {}, {"dp", "tp"});
  const auto on = [&](const Dims& shape, const Mesh& mesh, std::vector<Placement> placements) {
    return Counting(Sharding::OnMesh(shape, mesh, std::move(placements)), rank);
  };
  const double r = rank;
  const DTensor rows = Counting(Rows({6, 3}, 4), rank);
  const State::Tensor own = Of({r, r + 0.5});
  State state = Map{
      {"rows", rows},
      {"tied", rows},
      {"blocks", on({5, 7}, grid, {Shard(0), Shard(1)})},
      {"strided", on({10, 2}, grid, {StridedShard(0, 2), Shard(0)})},
      {"shuffled", on({2, 9}, Mesh({3}, {3, 0, 2}), {Shard(1)})},
      {"hybrid", on({1100, 1024}, grid, {Replicate(), Shard(0)})},
      {"flat",
       DTensor(Of({3 * r, 3 * r + 1, 3 * r + 2}), Sharding::Flat({2, 5}, int64_t{3} * rank))},
      {"fused", Counting(Sharding::Ranges({8}, 0, {{rank, rank + 1}, {rank + 4, rank + 5}}), rank)},
      {"scalar", Of({7}, Dims{}, DType::kInt64)},
      {"empty", Zeros({0, 3}, DType::kBFloat16)},
      {"mask", Of({1, 0, 1}, Dims{3}, DType::kBool)},
      {"differs", Of({r})},
      {"list", List{Of({1}), Tuple{2, Of({3})}}},
      {"values", Map{{25, "number"},
                     {"25", "text"},
                     {"a.b", None()},
                     {"big", BigInt{"-123456789012345678901234"}},
                     {"bytes", Bytes{std::string("\0\xff", 2)}},
                     {"nested", List{Map{{"x", 1.5}}, Tuple{true}, Map()}}}},
      {"cursor", PerRank(10 * rank)},
      {"own", PerRank(Map{{"a", own}, {"b", own}, {"n", rank}}, rank / 2)},
  };
  if (rank == 3) state["stage"]["\x1b[31mlast"] = Of({3});
  return state;
}

absl::Status Fill(const Arguments& arguments, int rank, int ranks) {
  std::atomic<int> calls_left =
      std::stoi(arguments.at(3)) == rank ? std::stoi(arguments.at(4)) : -1;
  const auto die = [&](std::string_view /*call*/, const std::string& /*path*/) {
    return --calls_left == 0 ? std::raise(SIGKILL) : 0;
  };
  const State state =
      Map{{"w", Counting(Rows({1 << 18}, ranks), rank, std::stod(arguments.at(2)))}};
  return Save(state, {MakePosixStore({.intercept = die}), arguments[1]}, {.overwrite = true})
      .status();
}

absl::Status Fail(const Arguments& arguments, int rank, int ranks) {
  const std::string how = rank == ranks - 1 ? arguments.at(2) : "";
  const auto intercept = [&](std::string_view call, const std::string& /*path*/) {
    if (call == "pwrite" && how == "frozen") std::raise(SIGSTOP);
    return call == "pwrite" && how == "full" ? ENOSPC : 0;
  };
  if (how == "absent") std::this_thread::sleep_for(1h);
  const State state = Map{{"w", Counting(Rows({how == "shape" ? 9 : 8}, ranks), rank)}};
  SaveOptions options{.overwrite = true};
  if (arguments[2] == "late") {
    // Only rank 1 has a short deadline, and only rank 0's deadline decides which rank is late.
    if (rank == 1) options.run.timeouts.absent = 500ms;
    if (how == "late") std::this_thread::sleep_for(3s);
    SK_RETURN_IF_ERROR(Gather(state, {.run = options.run}).status());
  }
  if (arguments[2] == "absent") options.run.timeouts.absent = 2s;
  if (arguments[2] == "frozen") options.run.timeouts.silent = 2s;
  return Save(state, {MakePosixStore({.intercept = intercept}), arguments[1]}, options).status();
}

absl::Status Groups(const Arguments& arguments, int rank) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  // A receive of the caller's own, which must not catch any of Shardkeep's messages.
  int word = 0;
  MPI_Request receive = MPI_REQUEST_NULL;
  MPI_Irecv(&word, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, half, &receive);
  const absl::Status status = [&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(const auto comm, MpiCommunicator(half));
    const State state =
        Map{{"w", Counting(Rows({4}, comm->size()), comm->rank(), 10 * (rank % 2))}};
    return Save(state, absl::StrCat(arguments.at(1), "/", rank % 2), {.comm = comm}).status();
  }();
  MPI_Cancel(&receive);
  MPI_Wait(&receive, MPI_STATUS_IGNORE);
  MPI_Comm_free(&half);
  return status;
}

absl::Status Dispatch(const Arguments& arguments, int rank, int ranks) {
  const std::string& command = arguments.at(0);
  if (command == "reshard") return Resave(arguments, rank, ranks);
  if (command == "random-move") return RandomMoves(arguments, rank);
  if (command == "rchar") return CountReads(arguments, rank, ranks);
  if (command == "huge") return Huge(rank);
  if (command == "budget") return Budget(arguments, rank, ranks);
  if (command == "stream") return FailInStream(arguments, rank, ranks);
  if (command == "repeat") return Repeat(arguments, rank, ranks);
  if (command == "leave") return Leave(arguments, rank, ranks);
  if (command == "fork") return Fork(arguments, rank, ranks);
  if (command == "fill-run") return FillRun(arguments, rank, ranks);
  if (command == "endless") return Endless(arguments, rank, ranks);
  if (command == "gpus") return PrintGpus();
  if (command.starts_with("random-")) return RandomStates(arguments, rank, ranks);
  if (command == "zoo") {
    SaveOptions options;
    if (arguments.size() > 2) options.max_file_size = std::stoll(arguments[2]);
    return Save(Zoo(rank), arguments.at(1), options).status();
  }
  if (command == "fill") return Fill(arguments, rank, ranks);
  if (command == "fail") return Fail(arguments, rank, ranks);
  if (command == "groups") return Groups(arguments, rank);
  return absl::InvalidArgumentError("unknown command");
}

int Main(const Arguments& arguments) {
  if (!arguments.empty() && arguments[0] == "forgetful") {
    std::cout << Save(Map{{"x", 1}}, arguments.back()).status().ToString() + "\n";
    return 0;
  }
  int provided = 0;
  int rank = 0;
  int ranks = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const absl::Status status = Guarded([&] { return Dispatch(arguments, rank, ranks); });
  std::cout << absl::StrCat("rank ", rank, ": ", status.ToString(), "\n") << std::flush;
  if (absl::IsDeadlineExceeded(status)) {
    // Gives the other survivors time to print, and then ends the rank that is stuck.
    std::this_thread::sleep_for(3s);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
  return status.ok() ? 0 : 1;
}

}  // namespace
}  // namespace shardkeep::testing

int main(int argc, char** argv) { return shardkeep::testing::Main({argv + 1, argv + argc}); }

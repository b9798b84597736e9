// The program shardkeep_bench_worker: one rank of Shardkeep, or of the raw device, in a benchmark.
// team.py starts it and lists its commands. The worker connects to team.py's socket, and answers
// each line with one line.
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <mpi.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <torch/cuda.h>

#include <array>
#include <fstream>
#include <iostream>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "bare_transport.h"
#include "raw_device.h"
#include "require.h"
#include "resident.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/shardkeep.h"
#include "slow_store.h"
#include "stall_probe.h"
#include "tier_probe.h"

namespace shardkeep::bench {
namespace {

class Worker {
 public:
  explicit Worker(c10::Device device) : device_(device) {}

  std::string Run(const std::vector<std::string>& words) {
    const std::string& command = words.at(0);
    if (command == "make") Make(words.at(1), {words.begin() + 2, words.end()});
    if (command == "clear") {
      for (const at::Tensor& local : locals_) local.zero_();
    }
    if (command == "digest") return Digest();
    if (command == "save") {
      if (words.at(2) == "uncached") comm_->session().save_plan = nullptr;
      Require(Save(state_, words.at(1)));
    }
    if (command == "load") {
      return ToString(Require(Load(state_, words.at(1),
                                   {.mode = LoadModeNamed(words.at(2)).value_or(LoadMode::kAuto)}))
                          .mode);
    }
    if (command == "limit") LimitBandwidth(std::stod(words.at(1)));
    if (command == "change") {
      for (const auto& [key, value] : *state_.As<Map>()) {
        if (absl::StrContains(key.name(), words.at(1))) value.tensor().add_(1);
      }
    }
    if (command == "step")
      return Step(words.at(1), words.at(2) == "incremental", words.at(3) == "background");
    if (command == "stall") {
      if (probe_ == nullptr) probe_ = std::make_unique<StallProbe>(state_);
      return absl::StrCat(probe_->Run({words.begin() + 1, words.end()}));
    }
    if (command == "tier") return tier_.Run({words.begin() + 1, words.end()});
    if (command == "gather") full_ = Require(Gather(state_));
    if (command == "scatter") Require(Scatter(state_, full_));
    if (command == "drop") {
      full_ = None();
      bare_.reset();
    }
    if (command == "bare") {
      if (words.at(1) == "prepare") bare_ = std::make_unique<BareTransport>(bytes_);
      if (words[1] == "gather") bare_->Gather();
      if (words[1] == "scatter") bare_->Scatter();
    }
    if (command == "write" || command == "read") {
      const RawMode mode{words.at(2) == "direct", std::stoi(words.at(3))};
      (command == "write" ? RawWrite : RawRead)(absl::StrCat(words.at(1), "/", comm_->rank()),
                                                bytes_, mode);
    }
    if (command == "fill") {
      RawFill(absl::StrCat(words.at(1), "/", comm_->rank()), memory_, std::stoi(words.at(2)));
    }
    if (command == "mark") {
      std::ofstream("/proc/self/clear_refs") << "5";
      resident_ = StatusBytes("VmRSS:");
    }
    if (command == "peak") return absl::StrCat(StatusBytes("VmHWM:") - resident_);
    return "";
  }

 private:
  void Make(const std::string& layout, const std::vector<std::string>& specs) {
    const Mesh mesh = Mesh::Line(comm_->size());
    for (const std::string& spec : specs) {
      const std::vector<std::string> parts = absl::StrSplit(spec, ',');
      Dims shape;
      for (size_t d = 1; d < parts.size(); ++d) shape.push_back(std::stoll(parts[d]));
      const Placement placement = layout == "whole"  ? Replicate()
                                  : layout == "rows" ? Shard(0)
                                                     : Shard(static_cast<int>(shape.size()) - 1);
      const Sharding sharding = Sharding::OnMesh(shape, mesh, {placement});
      const DTensor zeros = Require(DTensor::Zeros(DType::kFloat32, sharding, comm_->rank()));
      locals_.push_back(zeros.local().to(device_).uniform_());
      bytes_ += static_cast<int64_t>(locals_.back().nbytes());
      memory_.emplace_back(static_cast<std::byte*>(locals_.back().data_ptr()),
                           locals_.back().nbytes());
      state_[parts[0]] = DTensor(locals_.back(), sharding);
    }
  }

  // Saves the next step of the run in `folder`, which keeps ten. Returns the seconds up to the
  // commit, and the bytes that the job wrote.
  std::string Step(const std::string& folder, bool incremental, bool background) {
    if (!runs_.contains(folder)) {
      runs_.emplace(folder, Require(Checkpointer::Open(folder, {.retention = {.keep_last = 10},
                                                                .incremental = incremental,
                                                                .background = background,
                                                                .quiet = true})));
    }
    Checkpointer& run = runs_.at(folder);
    const Timing timing = Require(Require(run.Save(state_, ++step_)).Result()).timing;
    Require(run.Wait());
    return absl::StrCat(timing.seconds, " ", timing.job_bytes);
  }

  std::string Digest() const {
    uint64_t digest = 0;
    for (const at::Tensor& tensor : locals_) {
      const at::Tensor local = tensor.cpu();
      digest =
          31 * digest + Checksum(std::span(static_cast<const std::byte*>(local.const_data_ptr()),
                                           local.nbytes()));
    }
    return absl::StrCat(digest);
  }

  std::shared_ptr<Communicator> comm_ = Require(Communicator::Default());
  c10::Device device_;
  State state_;
  State full_;
  std::unique_ptr<BareTransport> bare_;
  std::unique_ptr<StallProbe> probe_;
  std::map<std::string, Checkpointer> runs_;
  TierProbe tier_{state_};
  int64_t step_ = 0;
  std::vector<at::Tensor> locals_;
  std::vector<std::span<std::byte>> memory_;
  int64_t bytes_ = 0;
  int64_t resident_ = 0;
};

// Answers commands until the socket closes. Waits in a blocking read, so that idle workers take no
// CPU from those being timed.
void Serve(const std::string& device_kind, const std::string& socket_path) {
  const int rank = Require(Communicator::Default())->rank();
  const c10::Device device(device_kind == "cuda" ? absl::StrCat("cuda:", rank) : device_kind);
  const c10::DeviceGuard current(device);
  sockaddr_un address{.sun_family = AF_UNIX};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  const int connection = ::socket(AF_UNIX, SOCK_STREAM, 0);
  if (::connect(connection, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    throw std::runtime_error("cannot connect to " + socket_path);
  }
  Worker worker(device);
  std::string received;
  std::array<char, 1 << 16> chunk{};
  for (ssize_t count = 0; (count = ::recv(connection, chunk.data(), chunk.size(), 0)) > 0;) {
    received.append(chunk.data(), count);
    if (!received.ends_with('\n')) continue;
    received.pop_back();
    const std::string answer = worker.Run(absl::StrSplit(std::exchange(received, {}), '\t')) + "\n";
    if (device.is_cuda()) torch::cuda::synchronize();
    ::send(connection, answer.data(), answer.size(), 0);
  }
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  try {
    if (argc != 3) throw std::runtime_error("usage: shardkeep_bench_worker cpu|cuda SOCKET");
    shardkeep::bench::Serve(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}

// Times the real planner and index code for a simulated job, once.
//
//   shardkeep_bench_plan FOLDER fsdp|fsdp-tp|zero RANKS TENSORS
//
// Prints plan_s, index_bytes and open_s. Messages between ranks are not simulated.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/engine/binder.h"
#include "shardkeep/dcp/engine/save_plan.h"
#include "shardkeep/dcp/engine/snapshot.h"
#include "shardkeep/planner/interner.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/commit.h"
#include "shardkeep/storage/footer.h"

namespace shardkeep::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint64_t kSaveId = 1;

double Since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Has an address of its own, and no elements: nothing here touches data.
class Placeholder final : public Array {
 public:
  explicit Placeholder(Dims shape) : shape_(std::move(shape)) {}
  absl::StatusOr<View> Open(Access /*access*/) const override {
    return View{&address_, DType::kFloat32, shape_, Dims(shape_.size(), 0), this};
  }
  void MarkChanged() const override {}

 private:
  Dims shape_;
  mutable std::byte address_{};
};

class NoBackend final : public Backend {
 public:
  State::Tensor Allocate(DType /*dtype*/, const Dims& /*shape*/) const override {
    throw std::logic_error("the simulated load has a tensor for every key");
  }
  void Cast(const std::byte* /*from*/, DType /*from_type*/, std::byte* /*to*/, DType /*to_type*/,
            int64_t /*count*/) const override {
    throw std::logic_error("the simulated load reads no data");
  }
};

// Every tensor has this shape, so that each of the ranks holds some of it under FSDP.
struct Job {
  std::string layout;
  Dims shape;
  int tensors = 0;

  absl::StatusOr<State> StateOf(int rank, int ranks) const {
    State state = Map();
    const auto add = [&](int t, const Dims& local, Sharding sharding) {
      state["model"][absl::StrCat("layers.", t / 8, ".block.weight_", t % 8)] =
          DTensor(std::make_shared<Placeholder>(local), std::move(sharding));
    };
    if (layout == "zero") {
      // One flat buffer of all tensors, in equal parts. A rank names the tensors that it has part
      // of.
      const int64_t size = Volume(shape);
      const Range mine = Chunk(size * tensors, ranks, rank);
      for (int64_t at = mine.start; at < mine.stop;) {
        const int64_t count = std::min(mine.stop - at, size - at % size);
        add(static_cast<int>(at / size), {count}, Sharding::Flat(shape, at % size));
        at += count;
      }
      return state;
    }
    const int tp = std::gcd(ranks, 8);
    const Mesh mesh = layout == "fsdp" ? Mesh::Line(ranks) : Mesh({ranks / tp, tp});
    for (int t = 0; t < tensors; ++t) {
      // With tensor parallelism, column-wise and row-wise layers take turns.
      using Placements = std::vector<Placement>;
      const Sharding sharding =
          Sharding::OnMesh(shape, mesh,
                           layout == "fsdp" ? Placements{Shard(0)}
                           : t % 2 == 0     ? Placements{StridedShard(0, tp), Shard(0)}
                                            : Placements{Shard(0), Shard(1)});
      SK_ASSIGN_OR_RETURN(const Dims local, sharding.LocalShape(rank));
      add(t, local, sharding);
    }
    return state;
  }
};

class Simulation {
 public:
  Simulation(Location folder, Job job, int ranks)
      : folder_(std::move(folder)), job_(std::move(job)), ranks_(ranks) {}

  // Rank 0 is the slowest: it does what every rank does, and makes the catalog and the index.
  absl::StatusOr<double> Plan() {
    Grouped<std::string> common;
    std::vector<std::string> particulars;
    SK_RETURN_IF_ERROR(DescribeAll(common, particulars));
    SK_ASSIGN_OR_RETURN(const State state, job_.StateOf(0, ranks_));

    const Clock::time_point start = Clock::now();
    SK_ASSIGN_OR_RETURN(const Snapshot snapshot, Snapshot::Take(state, 0, ranks_));
    const std::vector<LeafSpec> specs = snapshot.Specs();
    plan_.description = DescribeLeaves(specs);
    SK_ASSIGN_OR_RETURN(plan_.survey, Survey::Merge(common, particulars));
    SK_RETURN_IF_ERROR(plan_.Adopt(EncodeCatalog(ChooseWriters(plan_.survey, {})), specs, 0));
    const auto output = snapshot.Prepare(plan_.writes, plan_.leaf_of_entry);
    FilePlan file = PlanFiles(0, output->records, INT64_MAX).at(0);
    Footer(file);
    // All ranks write the same number of bytes, so rank 0's row stands for those that are not read.
    index_ = {kSaveId, plan_.encoded, std::vector(ranks_, file.file)};
    for (int rank = 0; rank < ranks_; ++rank) index_.files[rank].rank = rank;
    index_bytes_ = EncodeIndex(index_).size();
    return Since(start);
  }

  size_t index_bytes() const { return index_bytes_; }

  // From the path to the list of reads, with nothing in the page cache.
  absl::StatusOr<double> Open(int rank, int ranks) {
    SK_ASSIGN_OR_RETURN(State state, job_.StateOf(rank, ranks));
    SK_RETURN_IF_ERROR(WriteWhatIsRead(state, rank, ranks));

    const Clock::time_point start = Clock::now();
    SK_ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(folder_));
    const NoBackend backend;
    const Origin origin(*checkpoint);
    LoadContext context{origin, backend, rank, ranks};
    SK_ASSIGN_OR_RETURN(Scope scope, Scope::OfOrigin(context, "", {}));
    SK_ASSIGN_OR_RETURN(FlatState* const flat, PrepareState(scope, state));
    SK_RETURN_IF_ERROR(Bind(scope, *flat).status());
    SK_RETURN_IF_ERROR(context.findings.Enforce({}));
    SK_RETURN_IF_ERROR(PlanReads(*checkpoint, context.plan.requests).status());
    return Since(start);
  }

 private:
  static std::string Footer(FilePlan& file) {
    return EncodeFooter(kSaveId, std::vector<uint64_t>(CeilDiv(file.file.data_size, kBlockSize)),
                        file);
  }

  // What rank 0 receives. Ranks on a mesh all describe their state alike.
  absl::Status DescribeAll(Grouped<std::string>& common,
                           std::vector<std::string>& particulars) const {
    Interner<std::string> groups;
    for (int rank = 0; rank < (job_.layout == "zero" ? ranks_ : 1); ++rank) {
      SK_ASSIGN_OR_RETURN(const State state, job_.StateOf(rank, ranks_));
      SK_ASSIGN_OR_RETURN(const Snapshot snapshot, Snapshot::Take(state, rank, ranks_));
      const Description description = DescribeLeaves(snapshot.Specs());
      const auto [group, added] = groups.Add(description.common);
      if (added) common.distinct.push_back(description.common);
      common.group_of.push_back(group);
      particulars.push_back(description.particulars);
    }
    common.group_of.resize(ranks_, 0);
    particulars.resize(ranks_);
    return absl::OkStatus();
  }

  // Writes the index, and the footers that a loading rank needs, after holes in place of data.
  absl::Status WriteWhatIsRead(const State& state, int rank, int ranks) {
    SK_ASSIGN_OR_RETURN(const Snapshot snapshot, Snapshot::Take(state, rank, ranks));
    SK_ASSIGN_OR_RETURN(SavedKeys keys, SavedKeys::Make(plan_.catalog));
    std::set<int> writers;
    for (const LeafSpec& leaf : snapshot.Specs()) {
      const Entry& entry = plan_.catalog.entries.at(keys.Match({&leaf.path})[0]);
      for (const Box& box :
           leaf.boxes ? *leaf.boxes : RegularBoxes(leaf.on_mesh, leaf.shape, rank)) {
        for (const Piece& piece : PiecesToRead(entry, 0, box)) writers.insert(piece.rank);
      }
    }
    std::vector<std::string> names = {kIndexName};
    for (const int writer : writers) {
      std::vector<Record> records;
      for (const auto& [entry, box] : WritesOf(plan_.catalog, writer)) {
        records.push_back({entry, 0, box, box.Volume() * SizeOf(DType::kFloat32)});
      }
      FilePlan plan = PlanFiles(writer, records, INT64_MAX).at(0);
      const std::string footer = Footer(plan);
      index_.files[writer] = plan.file;
      const std::string path = (folder_ / names.emplace_back(ShardName(kSaveId, plan.file))).path();
      SK_RETURN_IF_ERROR(folder_.store().Remove(path));
      SK_ASSIGN_OR_RETURN(const auto file, folder_.store().Create(path, 0));
      SK_RETURN_IF_ERROR(file->WriteAt(plan.file.data_size, AsBytes(footer)));
      SK_RETURN_IF_ERROR(file->Finish());
    }
    SK_RETURN_IF_ERROR(IssueTicket(folder_, index_.save_id));
    SK_RETURN_IF_ERROR(PublishIndex(folder_, index_, IfExists::kReplace));
    for (const std::string& name : names) {
      const int file = ::open((folder_ / name).path().c_str(), O_RDONLY);
      ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
      ::close(file);
    }
    return absl::OkStatus();
  }

  Location folder_;
  Job job_;
  int ranks_;
  SavePlan plan_;
  Index index_;
  size_t index_bytes_ = 0;
};

absl::Status Run(const std::vector<std::string>& arguments) {
  const int ranks = std::stoi(arguments.at(2));
  Simulation simulation(arguments.at(0),
                        {arguments.at(1), {int64_t{8} * ranks, 1024}, std::stoi(arguments.at(3))},
                        ranks);
  SK_ASSIGN_OR_RETURN(const double plan_s, simulation.Plan());
  const int loaders = std::max(1, ranks / 4 * 3);
  double open_s = 0;
  for (const int rank : {0, loaders / 2, loaders - 1}) {
    SK_ASSIGN_OR_RETURN(const double seconds, simulation.Open(rank, loaders));
    open_s = std::max(open_s, seconds);
  }
  std::cout << plan_s << " " << simulation.index_bytes() << " " << open_s << "\n";
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardkeep::bench

int main(int argc, char** argv) {
  const absl::Status status =
      shardkeep::Guarded([&] { return shardkeep::bench::Run({argv + 1, argv + argc}); });
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}

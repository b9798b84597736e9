// Runs the real planner and index code for a simulated job, once, and prints its costs as JSON.
// planning.py runs this program for `./dev bench plan`.
//
//   shardkeep_bench_plan FOLDER fsdp|fsdp-tp|zero|405b|moe RANKS TENSORS
//
// Messages between ranks are counted, and take no time. Their number comes from real calls on a
// tiny state (see rounds.h). Their size is the size in those calls, plus the size of the payloads
// that grow with the state.
#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <iostream>
#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "resident.h"
#include "rounds.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/interner.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/load/match/matcher.h"
#include "shardkeep/dcp/save/save_plan.h"
#include "shardkeep/dcp/state/captured_state.h"
#include "shardkeep/storage/foreign/compression.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/native/footer.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "simulated_job.h"

namespace shardkeep::bench {
namespace {

using Clock = std::chrono::steady_clock;
using Figures = std::map<std::string, double>;

constexpr uint64_t kSaveId = 1;

double Since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// A round's payload as it travels between ranks, compressed if a real round would compress it.
struct Sent {
  static absl::StatusOr<Sent> Of(std::string payload, int ranks) {
    if (!IsCompressed(std::ssize(payload), ranks)) return Sent{std::move(payload)};
    SK_ASSIGN_OR_RETURN(payload, Compress(payload));
    return Sent{std::move(payload), Compression::kZstd};
  }

  absl::StatusOr<std::string> Received() const {
    return Unpack(*FileOf(bytes), {{0, size()}, compression}, kLargestUnpacked);
  }
  int64_t size() const { return std::ssize(bytes); }

  std::string bytes;
  Compression compression = Compression::kStored;
};

// Returns how many bytes rank 0 sends to tell all ranks which of them must send a payload: the
// first rank of each group of ranks with equal descriptions (see SimulatedJob::GroupSize).
absl::StatusOr<int64_t> BytesToChoose(const SimulatedJob& job) {
  std::vector<int64_t> senders;
  for (int rank = 0; rank < job.ranks; rank += job.GroupSize()) senders.push_back(rank);
  SK_ASSIGN_OR_RETURN(const Sent list, Sent::Of(EncodePayload(senders), job.ranks));
  return list.size() * (job.ranks - 1);
}

class Simulation {
 public:
  Simulation(Location folder, SimulatedJob job, const Rounds& rounds)
      : folder_(std::move(folder)), job_(std::move(job)), rounds_(rounds) {}

  // Measures the planning of a save on rank 0, which is the slowest rank: it does what every rank
  // does, and also makes the catalog and the index.
  absl::Status Plan() {
    const int ranks = job_.ranks;
    Grouped<Sent> descriptions;
    std::vector<std::string> particulars;
    SK_RETURN_IF_ERROR(DescribeAll(descriptions, particulars));
    SK_ASSIGN_OR_RETURN(const State state, job_.StateOf(0));
    SK_ASSIGN_OR_RETURN(int64_t bytes, BytesToChoose(job_));

    const Clock::time_point start = Clock::now();
    SK_ASSIGN_OR_RETURN(const CapturedState captured, CapturedState::Take(state, 0, ranks));
    const std::vector<LeafSpec> specs = captured.Specs();
    plan_.description = DescribeLeaves(specs);
    Grouped<std::string> common{.group_of = descriptions.group_of};
    for (const Sent& description : descriptions.distinct) {
      SK_ASSIGN_OR_RETURN(common.distinct.emplace_back(), description.Received());
      bytes += description.size();
    }
    SK_ASSIGN_OR_RETURN(plan_.survey, Survey::Merge(common, particulars));
    std::string catalog = EncodeCatalog(ChooseWriters(plan_.survey, {}));
    SK_ASSIGN_OR_RETURN(const Sent answer, Sent::Of(catalog, ranks));
    SK_RETURN_IF_ERROR(plan_.Adopt(std::move(catalog), specs, 0));
    const auto output = captured.Prepare(plan_.writes, plan_.leaf_of_entry);
    FilePlan file = PlanFiles(0, output->records, INT64_MAX).at(0);
    Footer(file);
    // The index needs a row for every rank's file. Each starts as a copy of rank 0's row, enlarged
    // to more than a rank's share of the bytes. WriteWhatIsRead corrects the rows of files that are
    // read.
    int64_t state_bytes = 0;
    for (const Entry& entry : plan_.catalog.entries) state_bytes += entry.bytes();
    file.file.size += state_bytes / ranks;
    file.file.data_size += state_bytes / ranks;
    index_ = {kSaveId, plan_.encoded, std::vector(ranks, file.file)};
    for (int rank = 0; rank < ranks; ++rank) index_.files[rank].rank = rank;
    Set("index_bytes", EncodeIndex(index_).size());
    Set("plan_s", Since(start));

    for (const std::string& own : particulars) bytes += std::ssize(own);
    Count("first_save", rounds_.first_save, ranks, bytes + answer.size() * (ranks - 1));
    Count("later_save", rounds_.later_save, ranks, 0);
    Set("tensors", plan_.catalog.entries.size());
    Set("state_bytes", state_bytes);
    return absl::OkStatus();
  }

  // Measures a load on `rank`, from opening the path to having the list of reads, with nothing in
  // the page cache. The rank also merges as many match reports as rank 0 would.
  absl::Status Open(const SimulatedJob& job, int rank) {
    SK_ASSIGN_OR_RETURN(State state, job.StateOf(rank));
    SK_RETURN_IF_ERROR(WriteWhatIsRead(state, rank, job.ranks));
    SK_ASSIGN_OR_RETURN(int64_t bytes, BytesToChoose(job));

    const Clock::time_point start = Clock::now();
    SK_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(folder_));
    const LoadSource source(*checkpoint);
    const std::unique_ptr<Backend> backend = MakeBackend();
    LoadContext context{source, *backend, rank, job.ranks};
    SK_ASSIGN_OR_RETURN(SavedSubtree subtree, SavedSubtree::OfSource(context, "", {}));
    SK_ASSIGN_OR_RETURN(FlatState* const flat, PrepareState(subtree, state));
    SK_RETURN_IF_ERROR(Match(subtree, *flat).status());
    context.matches.marks = subtree.marks();
    SK_ASSIGN_OR_RETURN(const Sent matches, Sent::Of(context.matches.Encode(), job.ranks));
    MatchReport all;
    for (int sender = 0; sender < job.ranks; sender += job.GroupSize()) {
      SK_ASSIGN_OR_RETURN(const std::string received, matches.Received());
      SK_RETURN_IF_ERROR(all.Merge(received));
      bytes += matches.size();
    }
    SK_RETURN_IF_ERROR(all.Enforce({}, true, {}));
    SK_ASSIGN_OR_RETURN(const ReadPlan reads, PlanReads(*checkpoint, context.plan.requests));
    Set("open_s", Since(start));

    Count("load", rounds_.load, job.ranks, bytes);
    int64_t wanted = 0;
    for (const ReadRequest& request : context.plan.requests) {
      wanted += request.Wanted().Volume() * SizeOf(request.dtype);
    }
    Set("read_over_wanted", static_cast<double>(reads.bytes) / static_cast<double>(wanted));
    return absl::OkStatus();
  }

  // Records a figure. If a name is set several times, the greatest value is kept.
  template <typename Number>
  void Set(const std::string& name, Number value) {
    figures_[name] = std::max(figures_[name], static_cast<double>(value));
  }

  const Figures& figures() const { return figures_; }

 private:
  static std::string Footer(FilePlan& file) {
    return EncodeFooter(kSaveId, std::vector<uint64_t>(CeilDiv(file.file.data_size, kBlockSize)),
                        file);
  }

  void Count(const std::string& call, const Traffic& with_one, int ranks, int64_t more_bytes) {
    Set(call + "_messages", with_one.messages * (ranks - 1));
    Set(call + "_bytes", with_one.bytes * (ranks - 1) + more_bytes);
  }

  // Fills `common` and `particulars` with the two parts of each rank's Description, as rank 0 would
  // receive them.
  absl::Status DescribeAll(Grouped<Sent>& common, std::vector<std::string>& particulars) const {
    Interner<std::string> groups;
    for (int rank = 0; rank < job_.ranks; rank += job_.GroupSize()) {
      SK_ASSIGN_OR_RETURN(const State state, job_.StateOf(rank));
      SK_ASSIGN_OR_RETURN(const CapturedState captured,
                          CapturedState::Take(state, rank, job_.ranks));
      const Description description = DescribeLeaves(captured.Specs());
      const auto [group, added] = groups.Add(description.common);
      if (added) {
        SK_ASSIGN_OR_RETURN(common.distinct.emplace_back(),
                            Sent::Of(description.common, job_.ranks));
      }
      common.group_of.insert(common.group_of.end(), job_.GroupSize(), group);
      particulars.insert(particulars.end(), job_.GroupSize(), description.particulars);
    }
    return absl::OkStatus();
  }

  // Writes the index, and the shard files that `rank` reads. Those files have real footers, and
  // holes in place of data.
  absl::Status WriteWhatIsRead(const State& state, int rank, int ranks) {
    SK_ASSIGN_OR_RETURN(const CapturedState captured, CapturedState::Take(state, rank, ranks));
    SK_ASSIGN_OR_RETURN(SavedKeys keys, SavedKeys::Make(plan_.catalog));
    std::set<int> writers;
    for (const LeafSpec& leaf : captured.Specs()) {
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
    Set("load_files", names.size());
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
  SimulatedJob job_;
  Rounds rounds_;
  SavePlan plan_;
  Index index_;
  Figures figures_;
};

absl::Status Run(const std::vector<std::string>& arguments) {
  const Location folder = arguments.at(0);
  const int ranks = std::stoi(arguments.at(2));
  // With this shape, each of the ranks holds some of every tensor under FSDP.
  const SimulatedJob job{
      arguments.at(1), ranks, std::stoi(arguments.at(3)), {int64_t{8} * ranks, 1024}};
  SK_ASSIGN_OR_RETURN(const Rounds rounds, CountRounds(folder / "rounds"));
  Simulation simulation(folder / "job", job, rounds);
  SK_RETURN_IF_ERROR(simulation.Plan());
  const SimulatedJob loading = job.Resized();
  for (const int rank : {0, loading.ranks / 2, loading.ranks - 1}) {
    SK_RETURN_IF_ERROR(simulation.Open(loading, rank));
  }
  simulation.Set("peak_bytes", StatusBytes("VmHWM:"));
  const auto format = [](std::string* out, const auto& figure) {
    absl::StrAppend(out, "\"", figure.first, "\": ", std::to_string(figure.second));
  };
  std::cout << "{" << absl::StrJoin(simulation.figures(), ", ", format) << "}\n";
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

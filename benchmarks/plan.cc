// Runs the real planner and index code for a simulated job, once, and prints its costs as JSON.
// planning.py runs this program for `./dev bench plan`.
//
//   shardkeep_bench_plan FOLDER fsdp|fsdp-tp|zero|405b|moe|exchanges RANKS TENSORS
//
// Messages between ranks are made and counted as they would travel, and take no time.
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/load/match/matcher.h"
#include "shardkeep/dcp/save/save_plan.h"
#include "shardkeep/dcp/state/captured_state.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "simulated_job.h"
#include "simulation.h"

namespace shardkeep::bench {
namespace {

class Simulation {
 public:
  Simulation(Location folder, SimulatedJob job, Figures& figures)
      : folder_(std::move(folder)), job_(std::move(job)), figures_(figures) {}

  // Measures the planning of a first save on rank 0, which is the busiest rank: it does what every
  // rank does, and also makes the catalog. Then measures the last rank's memory.
  absl::Status Plan() {
    std::vector<Description> descriptions;
    for (int rank = 0; rank < job_.ranks; rank += job_.GroupSize()) {
      SK_ASSIGN_OR_RETURN(const State state, job_.StateOf(rank));
      SK_ASSIGN_OR_RETURN(const auto captured, CapturedState::Take(state, rank, job_.ranks));
      descriptions.push_back(captured.Describe());
    }
    const auto gather = [&](std::string Description::* part) {
      return Arrivals::Of(job_.ranks,
                          [&](int rank) { return descriptions[rank / job_.GroupSize()].*part; });
    };
    SK_ASSIGN_OR_RETURN(const Arrivals common, gather(&Description::common));
    SK_ASSIGN_OR_RETURN(const Arrivals particulars, gather(&Description::particulars));
    figures_.Set("received_bytes", common.bytes() + particulars.bytes());

    SK_ASSIGN_OR_RETURN(State state, job_.StateOf(0));
    SK_ASSIGN_OR_RETURN(const CapturedState captured, CapturedState::Take(state, 0, job_.ranks));
    const Meter meter;
    SavePlan plan{.description = captured.Describe()};
    SK_ASSIGN_OR_RETURN(plan.overview.particulars, particulars.Open());
    SK_ASSIGN_OR_RETURN(plan.overview.common, common.Open());
    SK_ASSIGN_OR_RETURN(plan.encoded, plan.overview.MakeCatalog({}));
    SK_ASSIGN_OR_RETURN(const int64_t sent, BytesToAnnounce(plan.encoded, job_.ranks));
    SK_RETURN_IF_ERROR(plan.Adopt(plan.encoded, captured.leaves(), 0));
    figures_.Set("plan_s", meter.seconds());
    figures_.Set("sent_bytes", sent);
    figures_.Set("held_bytes", meter.held_bytes());
    figures_.Set("peak_bytes", meter.peak_bytes());

    SK_RETURN_IF_ERROR(Adopt(job_.ranks - 1, plan.encoded));
    SK_ASSIGN_OR_RETURN(catalog_, DecodeCatalog(plan.encoded));
    index_ = HollowIndex(catalog_, plan.encoded);
    int64_t state_bytes = 0;
    for (const Entry& entry : catalog_.entries) state_bytes += entry.bytes();
    figures_.Set("index_bytes", EncodeIndex(index_).size());
    figures_.Set("tensors", catalog_.entries.size());
    figures_.Set("state_bytes", state_bytes);
    return absl::OkStatus();
  }

  // Measures a load on `rank`, from opening the path to having the list of reads, with nothing in
  // the page cache. The rank also merges as many match reports as rank 0 would.
  absl::Status Open(const SimulatedJob& job, int rank) {
    SK_ASSIGN_OR_RETURN(State state, job.StateOf(rank));
    SK_ASSIGN_OR_RETURN(const std::set<int> writers, WritersFor(state, rank, job.ranks));
    SK_RETURN_IF_ERROR(WriteHollow(folder_, catalog_, index_, writers));
    figures_.Set("load_files", writers.size() + 1);

    const Meter meter;
    SK_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(folder_));
    const LoadSource source(*checkpoint);
    const std::unique_ptr<Backend> backend = MakeBackend();
    LoadContext context{source, *backend, rank, job.ranks};
    SK_ASSIGN_OR_RETURN(SavedSubtree subtree, SavedSubtree::OfSource(context, "", {}));
    SK_ASSIGN_OR_RETURN(FlatState* const flat, PrepareState(subtree, state));
    SK_RETURN_IF_ERROR(Match(subtree, *flat).status());
    context.matches.marks = subtree.marks();
    const std::vector reports(RankTree(0, job.ranks).children().size() + 1,
                              context.matches.Encode());
    SK_RETURN_IF_ERROR(MatchReport::Join(reports).status());
    SK_RETURN_IF_ERROR(context.matches.Enforce({}, true, {}));
    SK_ASSIGN_OR_RETURN(const ReadPlan reads, PlanReads(*checkpoint, context.plan.requests));
    figures_.Set("open_s", meter.seconds());
    figures_.Set("open_peak_bytes", meter.peak_bytes());

    int64_t wanted = 0;
    for (const ReadRequest& request : context.plan.requests) {
      wanted += request.Wanted().Volume() * SizeOf(request.dtype);
    }
    figures_.Set("read_over_wanted",
                 static_cast<double>(reads.bytes) / static_cast<double>(wanted));
    return absl::OkStatus();
  }

 private:
  // Measures the memory of a rank other than 0, which gets the catalog and derives its writes.
  absl::Status Adopt(int rank, const std::string& catalog) {
    SK_ASSIGN_OR_RETURN(const State state, job_.StateOf(rank));
    SK_ASSIGN_OR_RETURN(const CapturedState captured, CapturedState::Take(state, rank, job_.ranks));
    SK_ASSIGN_OR_RETURN(const Sent sent, Sent::Of(catalog, job_.ranks));
    const Meter meter;
    SavePlan plan{.description = captured.Describe()};
    SK_ASSIGN_OR_RETURN(plan.encoded, sent.Received());
    SK_RETURN_IF_ERROR(plan.Adopt(plan.encoded, captured.leaves(), rank));
    figures_.Set("other_peak_bytes", meter.peak_bytes());
    return absl::OkStatus();
  }

  // Returns the ranks whose files `rank` reads.
  absl::StatusOr<std::set<int>> WritersFor(const State& state, int rank, int ranks) const {
    SK_ASSIGN_OR_RETURN(const CapturedState captured, CapturedState::Take(state, rank, ranks));
    SK_ASSIGN_OR_RETURN(SavedKeys keys, SavedKeys::Make(catalog_));
    std::vector<const Path*> paths;
    for (const Leaf& leaf : captured.leaves()) paths.push_back(&leaf.path);
    std::set<int> writers;
    for (int leaf = 0; const int entry : keys.Match(paths)) {
      for (const Region& region : captured.leaves()[leaf++].regions) {
        for (const Piece& piece : PiecesToRead(catalog_.entries.at(entry), 0, region.box)) {
          writers.insert(piece.rank);
        }
      }
    }
    return writers;
  }

  Location folder_;
  SimulatedJob job_;
  Figures& figures_;
  Catalog catalog_;
  Index index_;
};

absl::Status Run(const std::vector<std::string>& arguments) {
  const Location folder = arguments.at(0);
  const int ranks = std::stoi(arguments.at(2));
  // With this shape, each of the ranks holds some of every tensor under FSDP.
  const SimulatedJob job{
      arguments.at(1), ranks, std::stoi(arguments.at(3)), {int64_t{8} * ranks, 1024}};
  Figures figures;
  if (job.layout == "exchanges") {
    SK_RETURN_IF_ERROR(SimulateExchanges(folder, ranks, job.tensors, figures));
  } else {
    Simulation simulation(folder, job, figures);
    SK_RETURN_IF_ERROR(simulation.Plan());
    const SimulatedJob loading = job.Resized();
    for (const int rank : {0, loading.ranks / 2, loading.ranks - 1}) {
      SK_RETURN_IF_ERROR(simulation.Open(loading, rank));
    }
  }
  const auto format = [](std::string* out, const auto& figure) {
    absl::StrAppend(out, "\"", figure.first, "\": ", std::to_string(figure.second));
  };
  std::cout << "{" << absl::StrJoin(figures.values, ", ", format) << "}\n";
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

// Defines SimulateExchanges of simulation.h. The code that plans an exchange runs here for rank 0,
// and for as many other ranks as it takes to make the letters that rank 0 gets.
//
// The waves of these jobs are alike, so only the first is planned. For each call, `NAME_s` is the
// time until that wave can move, `NAME_waves` the number of waves, and `NAME_wave_s` the time to
// plan one of them.
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/rank_tree.h"
#include "shardkeep/dcp/exchange/file_supply.h"
#include "shardkeep/dcp/exchange/schedule.h"
#include "shardkeep/dcp/exchange/waves.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "simulation.h"

namespace shardkeep::bench {
namespace {

using Letters = Scheduler::Letters;
using Requests = std::vector<ReadRequest>;

// A rank's part of each tensor, which is 32 KiB.
constexpr int64_t kRows = 8;
constexpr int64_t kColumns = 1024;
// In the default load, so many ranks want each shard.
constexpr int kReplicas = 4;

// Stands for a LiveState, which cannot be made without the other ranks.
class InMemory final : public Supply {
 public:
  InMemory(int ranks, bool on_rank0) : ranks_(ranks), on_rank0_(on_rank0) {}

  bool is_on_rank0() const override { return on_rank0_; }
  int64_t WaveKey(const ReadRequest& request) const override {
    return WaveKeyByEntry(request, ranks_);
  }
  absl::StatusOr<Routes> Route(Operation& /*operation*/,
                               std::span<const ReadRequest> /*requests*/) override {
    return absl::InternalError("the simulation routes its requests itself");
  }
  absl::StatusOr<std::vector<Batch>> Accept(std::span<Order> orders) override {
    std::vector<Batch> batches(1);
    for (int o = 0; o < std::ssize(orders); ++o) {
      batches[0].push_back({o, {0, orders[o].request.into.box.Volume()}});
    }
    return batches;
  }
  Region Find(const Portion& /*portion*/, const Box& box, std::byte* /*buffer*/) const override {
    return {box};
  }

 private:
  int ranks_;
  bool on_rank0_;
};

// Returns the routes of `requests` to their writers, or else to rank 0.
Routes RoutesOf(std::span<const ReadRequest> requests, bool to_writers) {
  Routes routes;
  for (int r = 0; r < std::ssize(requests); ++r) {
    routes[to_writers ? requests[r].writer : 0].push_back(r);
  }
  return routes;
}

class Exchanges {
 public:
  Exchanges(int ranks, int tensors, Figures& figures)
      : ranks_(ranks), tensors_(tensors), figures_(figures) {}

  // The ranks' files are wanted by three quarters as many ranks, in groups of replicas.
  absl::Status DefaultLoad() {
    const int ranks = std::max(ranks_ / 4 * 3 / kReplicas, 1) * kReplicas;
    const int64_t shards = ranks / kReplicas;
    const int64_t cells = CeilDiv(tensors_ * kRows * kColumns * 4, kBufferSize);
    SK_ASSIGN_OR_RETURN(const Arrivals arrivals, Arrivals::Of(ranks, [&](int rank) {
                          proto::WantedCells wanted;
                          wanted.add_starts(rank % shards * ranks_ / shards * cells);
                          wanted.add_stops(CeilDiv((rank % shards + 1) * ranks_, shards) * cells);
                          return wanted.SerializeAsString();
                        }));
    const Meter meter;
    SK_ASSIGN_OR_RETURN(Grouped<std::string> all, arrivals.Open());
    Grouped<proto::WantedCells> wanted{.group_of = std::move(all.group_of)};
    for (std::string& bytes : all.distinct) {
      SK_RETURN_IF_ERROR(DecodePayload(bytes, wanted.distinct.emplace_back()));
    }
    SK_ASSIGN_OR_RETURN(const int64_t sent,
                        BytesToAnnounce(EncodePayload(AssignCells(wanted)), ranks));
    figures_.Set("auto_s", meter.seconds());
    figures_.Set("auto_peak_bytes", meter.peak_bytes());
    figures_.Set("auto_sent_bytes", sent);
    return absl::OkStatus();
  }

  absl::Status Gather() {
    const Catalog catalog = CatalogOf(true);
    InMemory supply(ranks_, false);
    const Meter meter;
    Requests requests;
    for (int e = 0; e < tensors_; ++e) {
      SK_RETURN_IF_ERROR(
          At(catalog, e).RequestWhole(Into(Box::Whole(catalog.entries[e].shape)), requests));
    }
    Waves waves(supply, requests, Waves::Cut(Waves::Weigh(supply, requests)));
    const double before = meter.seconds();
    const std::span<ReadRequest> wanted = waves.Open(0);
    Scheduler scheduler(0, ranks_, wanted);
    Letters letters = scheduler.Orders(RoutesOf(wanted, true));
    const double ordered = meter.seconds();
    SK_ASSIGN_OR_RETURN(const Letters none,
                        scheduler.Serve(supply, {{0, letters.extract(0).mapped()}}));
    std::vector<int64_t> largest = {0};
    for (auto& [rank, letter] : letters) {
      Scheduler server(rank, ranks_, {});
      SK_ASSIGN_OR_RETURN(Letters manifests, server.Serve(supply, {{0, letter}}));
      letter = manifests.at(0);
      largest = std::max(largest, server.largest());
    }
    const double served = meter.seconds();
    SK_RETURN_IF_ERROR(scheduler.Finish(std::move(letters), largest).status());
    Record("gather", before, ordered - before + meter.seconds() - served, waves.count(), meter);
    return absl::OkStatus();
  }

  // Every rank has the same tally, so rank 0's stands for the others'.
  absl::Status Scatter() {
    const Catalog catalog = CatalogOf(false);
    InMemory supply(ranks_, true);
    SK_ASSIGN_OR_RETURN(const Requests own, RowsOf(catalog, 0, tensors_));
    Tally tally = Waves::Weigh(supply, own);
    for (auto& [key, pieces] : tally) pieces *= ranks_;
    const std::vector<int64_t> cuts = Waves::Cut(tally);
    const auto in_first = std::ranges::count_if(own, [&](const ReadRequest& request) {
      return cuts.empty() || supply.WaveKey(request) < cuts[0];
    });
    SK_ASSIGN_OR_RETURN(Letters orders, OrdersOf(catalog, ranks_, static_cast<int>(in_first)));
    // Rank 0 gets a tally of all keys from each child.
    const std::vector tallies(RankTree(0, ranks_).children().size() + 1, tally);
    return Serve("scatter", supply, tallies, std::move(orders), std::ssize(cuts) + 1);
  }

  // Each rank wants what one rank wrote, and so has one key.
  absl::Status Rank0(const Location& folder) {
    const Catalog catalog = CatalogOf(true);
    Tally tally;
    for (int rank = 0; rank < ranks_; ++rank) tally[rank] = tensors_;
    const std::vector<int64_t> cuts = Waves::Cut(tally);
    const int takers = cuts.empty() ? ranks_ : static_cast<int>(cuts[0]);
    std::set<int> writers;
    for (int rank = 0; rank < takers; ++rank) writers.insert(rank);
    SK_RETURN_IF_ERROR(
        WriteHollow(folder, catalog, HollowIndex(catalog, EncodeCatalog(catalog)), writers));
    SK_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(folder));
    FileSupply supply(catalog, checkpoint.get(), false, ranks_, std::identity());
    SK_ASSIGN_OR_RETURN(Letters orders, OrdersOf(catalog, takers, tensors_));
    return Serve("rank0", supply, {tally}, std::move(orders), std::ssize(cuts) + 1);
  }

 private:
  Catalog CatalogOf(bool sharded) const {
    const Layout layout = sharded ? Layout(MeshLayout{Mesh::Line(ranks_), {Shard(0)}}) : Layout(0);
    const auto copies = std::make_shared<const Copies>(Copies{{layout}});
    Catalog catalog{.world_size = ranks_};
    for (int t = 0; t < tensors_; ++t) {
      catalog.entries.push_back({.path = {absl::StrCat("layers.", t, ".weight")},
                                 .dtype = DType::kFloat32,
                                 .shape = {kRows * ranks_, kColumns},
                                 .copies = copies});
    }
    return catalog;
  }

  static LeafRef At(const Catalog& catalog, int entry) {
    return {.catalog = &catalog, .entry = entry, .leaf = &catalog.entries[entry]};
  }
  static Region Into(Box box) { return Region::Packed(std::move(box), nullptr, DType::kFloat32); }

  // Returns the requests of `rank` for its rows of the first `tensors` tensors.
  static absl::StatusOr<Requests> RowsOf(const Catalog& catalog, int rank, int tensors) {
    Requests requests;
    for (int e = 0; e < tensors; ++e) {
      SK_RETURN_IF_ERROR(
          At(catalog, e).Request(Into({{kRows * rank, 0}, {kRows, kColumns}}), false, requests));
    }
    return requests;
  }

  // Returns the letters to rank 0 in which the first `takers` ranks order their RowsOf.
  absl::StatusOr<Letters> OrdersOf(const Catalog& catalog, int takers, int tensors) const {
    Letters orders;
    for (int rank = 0; rank < takers; ++rank) {
      SK_ASSIGN_OR_RETURN(Requests requests, RowsOf(catalog, rank, tensors));
      orders[rank] = Scheduler(rank, ranks_, requests).Orders(RoutesOf(requests, false)).at(0);
    }
    return orders;
  }

  // Measures a call in which rank 0 cuts the waves from `tallies`, and serves `orders` in the
  // first.
  absl::Status Serve(const std::string& name, Supply& supply, const std::vector<Tally>& tallies,
                     Letters orders, int64_t waves) {
    const Meter meter;
    SK_RETURN_IF_ERROR(
        BytesToAnnounce(EncodePayload(Waves::Cut(Waves::Merge(supply, tallies))), ranks_).status());
    const double before = meter.seconds();
    Scheduler scheduler(0, ranks_, {});
    SK_RETURN_IF_ERROR(scheduler.Serve(supply, std::move(orders)).status());
    SK_RETURN_IF_ERROR(scheduler.Finish({}, scheduler.largest()).status());
    Record(name, before, meter.seconds() - before, waves, meter);
    return absl::OkStatus();
  }

  void Record(const std::string& name, double before, double wave, int64_t waves,
              const Meter& meter) {
    figures_.Set(name + "_s", before + wave);
    figures_.Set(name + "_wave_s", wave);
    figures_.Set(name + "_waves", waves);
    figures_.Set(name + "_peak_bytes", meter.peak_bytes());
  }

  int ranks_;
  int tensors_;
  Figures& figures_;
};

}  // namespace

absl::Status SimulateExchanges(const Location& folder, int ranks, int tensors, Figures& figures) {
  Exchanges exchanges(ranks, tensors, figures);
  SK_RETURN_IF_ERROR(exchanges.DefaultLoad());
  SK_RETURN_IF_ERROR(exchanges.Gather());
  SK_RETURN_IF_ERROR(exchanges.Scatter());
  return exchanges.Rank0(folder);
}

}  // namespace shardkeep::bench

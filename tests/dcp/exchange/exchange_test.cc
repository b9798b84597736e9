// Tests the load modes: which rank reads what, and what a failure during the transfers does.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <future>
#include <mutex>

#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kBytes = 48 << 20;
const Dims kShape = {3072, 4096};

// A tensor that three ranks have saved by rows, and a job of four.
struct SavedRows {
  SavedRows() {
    RequireOk(
        Job(3).Save(path, [](int rank) { return Map{{"w", Counting(Rows(kShape, 3), rank)}}; }));
  }

  static Sharding As(Placement placement) {
    return Sharding::OnMesh(kShape, Mesh::Line(4), {placement});
  }

  // Loads the tensor with `placement`, and checks the elements if the load succeeds.
  absl::Status Load(Placement placement, const LoadOptions& options,
                    const std::function<Location(int)>& location = {},
                    const std::function<void(int)>& after = {}) {
    job.states.assign(4, State());
    absl::Status status = job.Run([&](int rank) {
      State& state = job.states[rank] = Map{{"w", Blank(As(placement), rank)}};
      absl::Status outcome = job.LoadOn(rank, state, location ? location(rank) : path, options);
      if (after) after(rank);
      return outcome;
    });
    for (int rank = 0; status.ok() && rank < 4; ++rank) {
      CHECK((NumbersOf(job.states[rank]["w"]) == NumbersOf(Counting(As(placement), rank))));
    }
    return status;
  }

  // Returns `path` on a store that calls `hook` before each read of a shard file. `hook` returns an
  // errno or 0.
  Location WithReadHook(std::function<int()> hook) const {
    const auto intercept = [hook = std::move(hook)](std::string_view call,
                                                    const std::string& file) {
      return call == "pread" && file.ends_with(".shard") ? hook() : 0;
    };
    return {MakePosixStore({.intercept = intercept}), path};
  }

  std::vector<int64_t> BytesRead() const {
    std::vector<int64_t> bytes;
    bytes.reserve(job.loads.size());
    for (const LoadReport& report : job.loads) bytes.push_back(report.bytes_read);
    return bytes;
  }

  TempFolder root;
  std::string path = root / "c";
  Job job{4};
};

TEST_CASE_METHOD(SavedRows, "each mode reads what it promises") {
  const Placement placement = GENERATE(Replicate(), Shard(1));
  RequireOk(Load(placement, {.mode = LoadMode::kDirect}));
  CHECK(BytesRead() == std::vector(4, kBytes));
  RequireOk(Load(placement, {.mode = LoadMode::kExchange}));
  CHECK(BytesRead() == std::vector(4, kBytes / 4));
  RequireOk(Load(placement, {.mode = LoadMode::kRank0, .run = {.memory = 8 << 20}}));
  CHECK(BytesRead() == std::vector<int64_t>{kBytes, 0, 0, 0});
}

TEST_CASE_METHOD(SavedRows, "auto exchanges when ranks would read the same blocks from the disk") {
  const auto mode = [&](Placement placement, bool cached) {
    for (const std::string& file : FilesIn(path)) {
      const int descriptor = ::open(file.c_str(), O_RDONLY);
      ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
      ::close(descriptor);
      if (cached) FileContents(file);
    }
    // A file system that lives in memory cannot drop its files from the page cache.
    const std::string shard = FilesIn(path).at(0);
    const bool still_cached = Ok(MakePosixStore()->Open(shard))->IsCached(0, 4 << 20);
    RequireOk(Load(placement, {}));
    return std::pair(ToString(job.loads[3].mode), still_cached);
  };
  for (const Placement placement : {Replicate(), Shard(1)}) {
    const auto [chosen, cached] = mode(placement, false);
    CHECK(chosen == (cached ? "direct" : "exchange"));
    CHECK(mode(placement, true).first == "direct");
  }
  CHECK(mode(Shard(0), false).first == "direct");
}

TEST_CASE_METHOD(SavedRows, "only rank 0 needs to see the checkpoint") {
  RequireOk(
      Load(Shard(0), {.mode = LoadMode::kRank0}, [&](int rank) { return rank == 0 ? path : ""; }));
  CheckError(Load(Shard(0), {.mode = LoadMode::kRank0},
                  [&](int rank) { return rank == 0 ? root / "none" : path; }),
             Code::kNotFound, {"none"});

  const auto nothing = [](std::string_view /*call*/, const std::string& /*path*/) {
    return ENOENT;
  };
  const Location elsewhere(MakePosixStore({.intercept = nothing}), path);
  const auto blind = [&](int whom) {
    return [=, this](int rank) { return rank == whom ? elsewhere : path; };
  };
  RequireOk(Load(Shard(0), {}, blind(2)));
  CHECK(job.loads[2].mode == LoadMode::kRank0);
  CheckError(Load(Shard(0), {.mode = LoadMode::kExchange}, blind(2)), Code::kAborted,
             {"not shared"});
  CheckError(Load(Shard(0), {}, blind(0)), Code::kAborted, {"not shared"});

  // A rank that sees another checkpoint is not overruled.
  const Location other(MakeMemoryStore(), path);
  RequireOk(Save(Map{{"n", 1}}, other).status());
  CheckError(Load(Shard(0), {}, [&](int rank) { return rank == 1 ? other : blind(2)(rank); }),
             Code::kAborted, {"not shared"});
}

TEST_CASE_METHOD(SavedRows,
                 "a read that fails at any point is everyone's error, and the job goes on") {
  const Placement placement = GENERATE(Replicate(), Shard(1));
  const int culprit = GENERATE(0, 2);
  const LoadOptions options{.mode = culprit == 0 ? LoadMode::kRank0 : LoadMode::kExchange,
                            .run = {.threads = 2}};
  int during_transfers = 0;
  for (int reads = 0;; reads += 1 + reads / 3) {
    std::atomic<int> left = reads;
    const Location failing = WithReadHook([&] { return --left < 0 ? EIO : 0; });
    const absl::Status status =
        Load(placement, options, [&](int rank) { return rank == culprit ? failing : path; });
    if (status.ok()) break;
    CheckError(status, Code::kUnavailable, {"rank " + std::to_string(culprit), "Input/output"});
    during_transfers += StateModified(status) ? 1 : 0;
  }
  CHECK(during_transfers > 0);
}

TEST_CASE_METHOD(SavedRows, "rank 0 streams: data arrives before its last read") {
  std::promise<void> arrival;
  const std::shared_future<void> arrived = arrival.get_future().share();
  std::once_flag once;
  // Each file has a footer, and 16 MiB that take at least four reads.
  std::atomic<int> reads = 0;
  std::atomic<bool> in_time = true;
  const Location slow = WithReadHook([&] {
    if (++reads >= 15 && arrived.wait_for(60s) != std::future_status::ready) in_time = false;
    return 0;
  });
  RequireOk(job.Run([&](int rank) {
    LoadOptions options{.mode = LoadMode::kRank0, .run = {.threads = 1}};
    options.run.on_progress = [&, rank](int64_t done, int64_t /*total*/) {
      if (rank == 3 && done > 0) std::call_once(once, [&] { arrival.set_value(); });
    };
    State state = Map{{"w", Zeros(kShape)}};
    return job.LoadOn(rank, state, slow, options);
  }));
  CHECK((in_time && reads >= 15));
}

TEST_CASE_METHOD(SavedRows,
                 "the rank whose storage is stuck is named, not those that wait for it") {
  std::promise<void> other_done;
  const std::shared_future<void> done = other_done.get_future().share();
  std::atomic<int> footers = 3;
  const Location stuck = WithReadHook([&] {
    if (--footers < 0) done.wait();
    return 0;
  });
  LoadOptions options{.mode = LoadMode::kExchange};
  options.run.timeouts.stalled = 1s;
  CheckError(Load(
                 Replicate(), options, [&](int rank) { return rank == 2 ? stuck : path; },
                 [&](int rank) {
                   if (rank == 1) other_done.set_value();
                 }),
             Code::kDeadlineExceeded, {"rank 2: its storage"});
}

TEST_CASE("a rank that never calls is named") {
  for (const int call : {0, 1, 2}) {
    Job fresh(3);
    std::promise<void> first_done;
    CheckError(fresh.Run([&](int rank) {
      if (rank == 1) first_done.get_future().wait();
      LoadOptions options{.comm = fresh.comm(rank)};
      if (rank == 0) options.run.timeouts.absent = 500ms;
      State state = Map{{"n", 1}};
      const State source = state;
      absl::Status status = call == 0
                                ? Gather(state, {.comm = options.comm, .run = options.run}).status()
                            : call == 1 ? Scatter(state, source, options).status()
                                        : Reshard(state, source, options).status();
      if (rank == 0) first_done.set_value();
      return status;
    }),
               Code::kDeadlineExceeded, {"no word from rank 1"});
  }
}

}  // namespace
}  // namespace shardkeep::testing

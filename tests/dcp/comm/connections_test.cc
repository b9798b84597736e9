// Tests a job of thousands of ranks that talk over real sockets, as under torchrun. Each rank is a
// thread with a table of file descriptors of its own, to which the limit on open files applies as
// it would to a process.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <thread>

#include "shardkeep/base/status.h"
#include "support/job.h"
#include "support/socket_ranks.h"

namespace shardkeep::testing {
namespace {

// One rank's part in the job. The main thread makes and compares the tensors, since thousands of
// threads in LibTorch's operators spin for minutes on a lock of OpenMP.
struct Rank {
  State saved;
  State loaded;
  absl::Status outcome;
  int64_t open_files = 0;

  absl::Status SaveAndLoad(const std::shared_ptr<Communicator>& comm, const std::string& path) {
    // On a few cores, a rank may wait long for its turn among the others.
    const RunOptions run{.threads = 1, .timeouts = {.silent = std::chrono::minutes(9)}};
    SK_ASSIGN_OR_RETURN(const SaveHandle save, SaveAsync(saved, path, {.comm = comm, .run = run}));
    SK_RETURN_IF_ERROR(save.Result().status());
    SK_RETURN_IF_ERROR(Load(loaded, path, {.comm = comm, .run = run}).status());
    open_files = std::ssize(FilesIn("/proc/thread-self/fd"));
    return absl::OkStatus();
  }
};

// Returns how many files rank 0 has open at the end.
int64_t PlayJob(int size, rlim_t most_files) {
  const rlimit limit{most_files, most_files};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &limit) == 0);
  // With huge pages, the ranks' buffers would take 8 GiB.
  REQUIRE(::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
  const TempFolder folder;
  SocketJob job(size);
  // Pairs of ranks swap half of their elements.
  const Sharding before = Rows({size, 6}, size);
  const Sharding after = Sharding::OnMesh({size, 6}, Mesh({size / 2, 2}), {Shard(0), Shard(1)});
  std::vector<Rank> ranks(size);
  for (int r = 0; r < size; ++r) {
    ranks[r].saved = Map{{"w", Counting(before, r)}, {"step", 7}};
    ranks[r].loaded = Map{{"w", Blank(after, r)}, {"step", 0}};
  }
  {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int r = 0; r < size; ++r) {
      threads.emplace_back([&, r] {
        ranks[r].outcome = Guarded([&]() -> absl::Status {
          if (::unshare(CLONE_FILES) != 0) return absl::InternalError("cannot unshare");
          SK_ASSIGN_OR_RETURN(const auto comm, job.Join(r));
          return ranks[r].SaveAndLoad(comm, folder / "c");
        });
      });
    }
  }
  for (int r = 0; r < size; ++r) {
    RequireOk(ranks[r].outcome);
    REQUIRE(NumbersOf(ranks[r].loaded["w"]) == NumbersOf(Counting(after, r)));
    REQUIRE(ranks[r].loaded["step"] == 7);
    REQUIRE(ranks[r].open_files < 100);
  }
  return ranks[0].open_files;
}

TEST_CASE("512 ranks save in the background and load, each within 256 open files") {
  PlayJob(512, 256);
}

// Hidden, because it may take minutes on a few cores. `./dev test soak` runs it.
TEST_CASE("4,096 ranks save in the background and load, each within 1,024 open files", "[.]") {
  // Rank 0 has 28 children on each of two communicators.
  CHECK(PlayJob(4096, 1024) >= int64_t{2} * 28);
}

}  // namespace
}  // namespace shardkeep::testing

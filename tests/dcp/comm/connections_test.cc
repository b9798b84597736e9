// Tests a job of thousands of ranks that talk over real sockets, as under torchrun. Each rank is a
// thread with a table of file descriptors of its own, to which the limit on open files applies as
// it would to a process.
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <atomic>
#include <thread>

#include "shardkeep/base/status.h"
#include "support/job.h"
#include "support/socket_ranks.h"

namespace shardkeep::testing {
namespace {

constexpr int kRanks = 4096;

absl::Status SaveAndLoad(const std::shared_ptr<Communicator>& comm, const std::string& path) {
  const int rank = comm->rank();
  const RunOptions run{.threads = 1};
  const State state = Map{{"w", Counting(Rows({kRanks, 6}, kRanks), rank)}, {"step", 7}};
  SK_ASSIGN_OR_RETURN(const SaveHandle saving, SaveAsync(state, path, {.comm = comm, .run = run}));
  SK_RETURN_IF_ERROR(saving.Result().status());

  // Pairs of ranks swap half of their elements.
  const Sharding other = Sharding::OnMesh({kRanks, 6}, Mesh({kRanks / 2, 2}), {Shard(0), Shard(1)});
  State loaded = Map{{"w", Blank(other, rank)}, {"step", 0}};
  SK_RETURN_IF_ERROR(Load(loaded, path, {.comm = comm, .run = run}).status());
  const bool right =
      NumbersOf(loaded["w"]) == NumbersOf(Counting(other, rank)) && loaded["step"] == 7;
  return right ? absl::OkStatus() : absl::InternalError("the load gave other values");
}

TEST_CASE("4,096 ranks save in the background and load, each within 1,024 open files") {
  const rlimit limit{1024, 1024};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &limit) == 0);
  // With huge pages, the ranks' buffers would take 8 GiB.
  REQUIRE(::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
  const TempFolder folder;
  SocketJob job(kRanks);
  std::vector<absl::Status> outcomes(kRanks);
  std::vector<int64_t> open_files(kRanks);
  {
    std::vector<std::jthread> threads;
    threads.reserve(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      threads.emplace_back([&, rank] {
        outcomes[rank] = Guarded([&]() -> absl::Status {
          if (::unshare(CLONE_FILES) != 0) return absl::InternalError("cannot unshare");
          SK_ASSIGN_OR_RETURN(const auto comm, job.Join(rank));
          SK_RETURN_IF_ERROR(SaveAndLoad(comm, folder / "c"));
          open_files[rank] = std::ssize(FilesIn("/proc/thread-self/fd"));
          return absl::OkStatus();
        });
      });
    }
  }
  for (const absl::Status& outcome : outcomes) RequireOk(outcome);
  // Rank 0 has 28 children on each of two communicators.
  CHECK((open_files[0] >= 2 * 28 && std::ranges::max(open_files) < 100));
}

}  // namespace
}  // namespace shardkeep::testing

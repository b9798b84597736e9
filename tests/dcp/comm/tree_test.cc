// Tests the tree of ranks, and that rounds, letters and failures pass along it, in a job that is
// three links deep.
#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <future>
#include <thread>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/operation.h"
#include "support/job.h"
#include "support/socket_ranks.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;
using Integers = std::vector<int64_t>;

// Rank 64 is a child of rank 0, 72 of 64, and 73 of 72.
constexpr int kDeep = 75;

TEST_CASE("every rank is reached from every other, through ranks with few neighbours") {
  for (const int size : {1, 2, 9, 10, 64, 65, 75, 600}) {
    int deepest = 0;
    for (int rank = 0; rank < size; ++rank) {
      const RankTree tree(rank, size);
      for (const int child : tree.children()) REQUIRE(RankTree(child, size).parent() == rank);
      for (int to = 0; to < size; to += rank == 0 ? 1 : 7) {
        int links = 0;
        for (int at = rank; at != to && links < 99; at = RankTree(at, size).Towards(to)) ++links;
        REQUIRE(links <= 2 * tree.Height());
        if (rank == 0) deepest = std::max(deepest, links);
      }
    }
    CHECK(deepest == RankTree(0, size).Height());
  }
  CHECK(RankTree(0, 100'000).children().size() == 38);
  CHECK(RankTree(8, 100'000).Neighbours() == std::vector{9, 10, 11, 12, 13, 14, 15, 0});
}

// A job whose ranks talk through mailboxes, or else over sockets.
struct DeepJob {
  DeepJob() {
    if (!GENERATE(false, true)) return;
    for (int rank = 0; rank < kDeep; ++rank) comms[rank] = Ok(sockets.Join(rank));
  }

  // Runs `body` as one operation on each rank that has a communicator, and returns the outcome,
  // which must be the same on all of them.
  absl::Status Run(const std::function<absl::Status(Operation&)>& body,
                   const RunOptions& run = {}) {
    std::vector<std::future<absl::Status>> ranks;
    for (const auto& comm : comms) {
      if (comm == nullptr) continue;
      ranks.push_back(
          std::async(std::launch::async, [&] { return Operation::Run(comm, run, body); }));
    }
    absl::Status first = ranks[0].get();
    for (auto& rank : std::span(ranks).subspan(1)) CHECK(rank.get().ToString() == first.ToString());
    return first;
  }

  SocketJob sockets{kDeep};
  std::vector<std::shared_ptr<Communicator>> comms = Communicator::Threads(kDeep);
};

TEST_CASE_METHOD(DeepJob, "rounds keep the order of the ranks, and letters reach any rank") {
  std::atomic<int> right = 0;
  RequireOk(Run([&](Operation& operation) -> absl::Status {
    const int rank = operation.rank();
    Integers wanted(kDeep);
    for (int r = 0; r < kDeep; ++r) wanted[r] = r * r % 11;
    SK_ASSIGN_OR_RETURN(const Integers all,
                        operation.Round<Integers>(wanted[rank], std::identity()));
    SK_ASSIGN_OR_RETURN(const Integers greatest, operation.Greatest({rank, -rank}));

    // The letters of rank 73 are larger than a socket's buffer.
    const auto letter = [](int from, int to) {
      return absl::StrCat(from, std::string(from == 73 ? 1 << 20 : 1, '>'), to);
    };
    Operation::Letters out;
    Operation::Letters in;
    for (int other = rank % 3; other < kDeep; other += 3) {
      out[other] = letter(rank, other);
      in[other] = letter(other, rank);
    }
    SK_ASSIGN_OR_RETURN(out, operation.Deliver(std::move(out)));
    right += all == wanted && greatest == Integers{kDeep - 1, 0} && out == in ? 1 : 0;
    return operation.Barrier();
  }));
  CHECK(right == kDeep);
}

TEST_CASE_METHOD(DeepJob, "a failure anywhere is everyone's, after the same rounds") {
  for (const int culprit : {0, 5, 64, 72, 73}) {
    std::atomic<int> rounds = 0;
    CheckError(Run([&](Operation& operation) {
                 for (int round = 0;; ++round, ++rounds) {
                   if (round == 3 && operation.rank() == culprit) return absl::UnknownError("boom");
                   SK_RETURN_IF_ERROR(operation.Barrier());
                 }
               }),
               Code::kUnknown, {absl::StrCat("rank ", culprit, ": boom")});
    CHECK(rounds == 3 * kDeep);
  }
  RequireOk(Run([](Operation& operation) { return operation.Barrier(); }));
}

TEST_CASE_METHOD(DeepJob, "a rank that is away holds up its subtree, and is not taken for dead") {
  RequireOk(Run(
      [](Operation& operation) {
        SK_RETURN_IF_ERROR(operation.Barrier());
        SK_RETURN_IF_ERROR(operation.Away([&] {
          std::this_thread::sleep_for(operation.rank() == 72 ? 2500ms : 0ms);
          return absl::OkStatus();
        }));
        return operation.Barrier();
      },
      {.timeouts = {.silent = 2s}}));
}

TEST_CASE_METHOD(DeepJob, "an absent rank is named by all, also by those below it") {
  const int absent = GENERATE(64, 73);
  const std::shared_ptr<Communicator> kept = std::move(comms[absent]);
  CheckError(Run([](Operation& operation) { return operation.Barrier(); },
                 {.timeouts = {.absent = 1500ms}}),
             Code::kDeadlineExceeded, {absl::StrCat("no word from rank ", absent, " ")});
}

TEST_CASE("a rank that has gone from the middle of the tree is named at once") {
  SocketJob sockets(kDeep);
  std::vector<std::future<absl::Status>> ranks;
  std::vector<std::shared_ptr<Communicator>> comms;
  comms.reserve(kDeep);
  for (int rank = 0; rank < kDeep; ++rank) comms.push_back(Ok(sockets.Join(rank)));
  std::atomic<int> connected = 0;
  ranks.reserve(kDeep);
  for (int rank = 0; rank < kDeep; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      const auto barrier = [](Operation& operation) { return operation.Barrier(); };
      SK_RETURN_IF_ERROR(Operation::Run(comms[rank], {}, barrier));
      for (++connected; connected < kDeep;) std::this_thread::sleep_for(1ms);
      if (rank != 72) return Operation::Run(comms[rank], {}, barrier);
      comms[rank] = nullptr;
      return absl::OkStatus();
    }));
  }
  for (int rank = 0; rank < kDeep; ++rank) {
    if (rank != 72) CheckError(ranks[rank].get(), Code::kDeadlineExceeded, {"rank 72 is lost"});
  }
}

}  // namespace
}  // namespace shardkeep::testing

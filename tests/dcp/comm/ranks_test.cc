// Tests that collective calls end with the same outcome on every rank when ranks disagree, fail,
// are slow or never call.
#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <future>
#include <thread>

#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/storage/posix_store.h"
#include "shardkeep/storage/store_helpers.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

using namespace std::chrono_literals;

// A Stateful that runs a function whenever it is captured or restored.
struct Hook final : Stateful {
  explicit Hook(std::function<void()> on_use) : run(std::move(on_use)) {}
  absl::StatusOr<State> Capture() override {
    run();
    return State(1);
  }
  absl::Status Restore(State /*loaded*/) override { return Capture().status(); }
  std::function<void()> run;
};

// A rank whose messages say that it runs another release. Of two values of one field in a protobuf
// message, the last counts.
class OtherRelease final : public Communicator {
 public:
  OtherRelease(std::shared_ptr<Communicator> inner, const std::string& release)
      : Communicator(inner->rank(), inner->size()),
        inner_(std::move(inner)),
        field_(std::string{7 << 3 | 2, static_cast<char>(release.size())} + release) {}

  absl::Status Send(int to, std::shared_ptr<const std::string> bytes) override {
    return inner_->Send(to, std::make_shared<std::string>(*bytes + field_));
  }
  absl::StatusOr<std::optional<Message>> Poll() override { return inner_->Poll(); }
  bool AllSent() const override { return inner_->AllSent(); }
  void Wait(std::chrono::microseconds longest) override { inner_->Wait(longest); }
  Transport* transport() override { return inner_->transport(); }

 private:
  std::shared_ptr<Communicator> inner_;
  std::string field_;
};

struct ThreeRanks {
  static State Make(int rank) { return Map{{"w", Counting(Rows({6}, 3), rank)}}; }

  // Returns `path` on a store that calls `hook` before each write. `hook` returns an errno or 0.
  Location Writing(std::function<int()> hook) const {
    return {
        MakePosixStore({.intercept =
                            [hook = std::move(hook)](std::string_view call, const std::string&) {
                              return call == "pwrite" ? hook() : 0;
                            }}),
        path};
  }

  TempFolder root;
  std::string path = root / "c";
  Job job{3};
};

TEST_CASE_METHOD(ThreeRanks, "a rank of another release is named on every rank") {
  const std::string release = GENERATE("9.9.9+abcd", "");
  const auto other = std::make_shared<OtherRelease>(job.comm(2), release);
  const auto save = [&](int rank) {
    return Save(Make(rank), path, {.comm = rank == 2 ? other : job.comm(rank)}).status();
  };
  CheckError(job.Run(save), Code::kInvalidArgument,
             {"different releases of Shardkeep: rank 0 has 0.",
              release.empty() ? "rank 2 has an older one" : "rank 2 has 9.9.9+abcd"});
  CHECK_FALSE(std::filesystem::exists(path));
}

TEST_CASE_METHOD(ThreeRanks, "an error's tags reach every rank, and its words are no tags") {
  const bool tagged = GENERATE(false, true);
  std::atomic<int> have_tag = 0;
  const auto fail_on_rank_1 = [&](Operation& operation) {
    if (operation.rank() != 1) return operation.Barrier();
    return tagged ? LostToRival("it is gone") : absl::AbortedError("Is another job saving there?");
  };
  CheckError(job.Run([&](int rank) {
    absl::Status status = Operation::Run(job.comm(rank), {}, fail_on_rank_1);
    have_tag += HasTag(Within("later", status), kRivalTag) ? 1 : 0;
    return status;
  }),
             Code::kAborted, {"rank 1: ", "Is another job saving there?"});
  CHECK(have_tag == (tagged ? 3 : 0));
}

TEST_CASE_METHOD(ThreeRanks, "one rank's bad argument is everyone's error, and the job goes on") {
  for (int culprit = 0; culprit < 3; ++culprit) {
    const std::string name = "rank " + std::to_string(culprit);
    const auto save = [&](const Location& odd_path, const SaveOptions& odd_options) {
      return job.Run([&](int rank) {
        return rank == culprit ? job.SaveOn(rank, Make(rank), odd_path, odd_options)
                               : job.SaveOn(rank, Make(rank), path);
      });
    };
    CheckError(save(root / "other", {}), Code::kInvalidArgument, {name, "the path", "other"});
    CheckError(save("", {}), Code::kInvalidArgument, {name, "empty"});
    CheckError(save(path, {.overwrite = true}), Code::kInvalidArgument, {name, "overwrite"});
    CheckError(save(path, {.run = {.memory = 1}}), Code::kInvalidArgument, {name, "memory"});
    CheckError(save(path, {.run = {.timeouts = {.silent = 0s}}}), Code::kInvalidArgument,
               {name, "timeouts"});
    CheckError(job.Run([&](int rank) {
      State state = Make(rank);
      return rank == culprit ? job.LoadOn(rank, state, path) : job.SaveOn(rank, state, path);
    }),
               Code::kInvalidArgument, {name, "'Load'", "'Save'"});
  }
  CHECK(FilesIn(root / "").empty());
  RequireOk(job.Run(
      [&](int rank) { return job.SaveOn(rank, Make(rank), rank == 1 ? path + "/." : path); }));
}

TEST_CASE_METHOD(ThreeRanks, "a failure reaches the others while rank 0 is still writing") {
  std::promise<void> bystander_done;
  const std::shared_future<void> done = bystander_done.get_future().share();
  std::atomic<bool> in_time = true;
  const Location locations[] = {Writing([&] {
                                  if (done.wait_for(60s) != std::future_status::ready)
                                    in_time = false;
                                  return 0;
                                }),
                                Writing([] { return EIO; }), path};
  CheckError(job.Run([&](int rank) {
    absl::Status status = job.SaveOn(rank, Make(rank), locations[rank]);
    if (rank == 2) bystander_done.set_value();
    return status;
  }),
             Code::kUnavailable, {"rank 1", "-00001-0.shard", "Input/output error"});
  CHECK(in_time);
  CHECK(FilesIn(path).empty());
}

TEST_CASE_METHOD(ThreeRanks, "slow storage and slow objects are not taken for dead ranks") {
  const RunOptions run{.timeouts = {.silent = 1s}};
  std::atomic<bool> slept = false;
  const Location slow = Writing([&] {
    if (!slept.exchange(true)) std::this_thread::sleep_for(2500ms);
    return 0;
  });
  RequireOk(job.Save(slow, [](int /*rank*/) { return Map{{"hook", 1}}; }, {.run = run}));
  RequireOk(job.Load(path,
                     [](int rank) {
                       return Map{{"hook", std::make_shared<Hook>([=] {
                                     std::this_thread::sleep_for(rank == 1 ? 1500ms : 0ms);
                                   })}};
                     },
                     {.run = run}));
}

TEST_CASE_METHOD(ThreeRanks, "stuck storage meets its deadline") {
  std::promise<void> other_done;
  const std::shared_future<void> done = other_done.get_future().share();
  const Location stuck = Writing([&] {
    done.wait();
    return 0;
  });
  CheckError(job.Run([&](int rank) {
    SaveOptions options;
    if (rank == 1) options.run.timeouts.stalled = 500ms;
    absl::Status status = job.SaveOn(rank, Make(rank), rank == 1 ? stuck : path, options);
    if (rank == 2) other_done.set_value();
    return status;
  }),
             Code::kDeadlineExceeded, {"rank 1", "no progress"});
}

TEST_CASE_METHOD(ThreeRanks, "an absent rank is named, and learns of it when it comes") {
  std::promise<void> first_done;
  CheckError(job.Run([&](int rank) {
    if (rank == 2) first_done.get_future().wait();
    SaveOptions options;
    if (rank == 0) options.run.timeouts.absent = 1s;
    absl::Status status = job.SaveOn(rank, Make(rank), path, options);
    if (rank == 0) first_done.set_value();
    return status;
  }),
             Code::kDeadlineExceeded, {"rank 2", "1 s"});
}

TEST_CASE_METHOD(ThreeRanks, "a rank that waits for an absent rank 0 gives up") {
  CheckError(job.SaveOn(1, Make(1), path, {.run = {.timeouts = {.absent = 50ms}}}),
             Code::kDeadlineExceeded, {"rank 0"});
}

TEST_CASE_METHOD(ThreeRanks, "an exception in the caller's code is an error on every rank") {
  const auto make = [](int rank) {
    return Map{{"hook", std::make_shared<Hook>([=] {
                  if (rank == 2) throw std::runtime_error("boom");
                })}};
  };
  CheckError(job.Save(path, make), Code::kUnknown, {"rank 2", "'hook'", "boom"});
  const auto fail = [](int64_t /*done*/, int64_t /*total*/) {
    throw std::runtime_error("no terminal");
  };
  CheckError(job.Save(path, Make, {.run = {.on_progress = fail}}), Code::kUnknown, {"no terminal"});
  CHECK(FilesIn(path).empty());
}

TEST_CASE_METHOD(ThreeRanks, "the ranks share verify, diff and convert") {
  const auto make = [](int shift) {
    return [=](int rank) {
      return Map{{"w", Counting(Rows({3000, 1000}, 3), rank, rank == 2 ? shift : 0)}};
    };
  };
  RequireOk(job.Save(path, make(0)));
  RequireOk(job.Save(root / "changed", make(1)));
  std::vector<SaveReport> converted(3);
  std::vector<DiffReport> diffs(3);
  std::vector<VerifyReport> verified(3);
  RequireOk(job.Run([&](int rank) {
    converted[rank] =
        Convert(path, path, {.world_size = 6, .overwrite = true, .comm = job.comm(rank)}).value();
    diffs[rank] = Diff(path, root / "changed", {job.comm(rank)}).value();
    verified[rank] = Verify(path, {job.comm(rank)}).value();
    return absl::OkStatus();
  }));
  for (int rank = 0; rank < 3; ++rank) {
    CHECK(converted[rank].bytes_written / 100'000 == 40);
    REQUIRE(diffs[rank].differences.size() == 1);
    CHECK(diffs[rank].differences[0].detail == "first differs at [2000, 0]");
    CHECK((verified[rank].files == 6 && verified[rank].damage.empty()));
  }
}

}  // namespace
}  // namespace shardkeep::testing

// Tests that a run keeps the right checkpoints through crashes. Seeded random histories of jobs
// that resume, save, prune and crash are checked against a model of the run.
#include <algorithm>
#include <set>

#include "crash/disk.h"
#include "crash/seeds.h"
#include "crash/versions.h"
#include "shardkeep/base/status.h"

namespace shardkeep::testing {
namespace {

constexpr int kJobs = 4;

struct Kept {
  // Identifies the save. Each save has a higher version than the one before.
  int64_t version = 0;
  int64_t step = 0;
  bool pinned = false;

  auto operator<=>(const Kept&) const = default;
};

// The run's checkpoints, oldest first.
using Model = std::vector<Kept>;

// Returns what stays of `all` after the job that saved the last of them has pruned. A job removes
// no checkpoint of a later step than its own.
Model Retained(const Model& all, int keep_last) {
  Model kept;
  std::set<int64_t> steps;
  for (auto one = all.rbegin(); one != all.rend(); ++one) {
    const bool recent = one->step > all.back().step ||
                        (steps.insert(one->step).second && std::ssize(steps) <= keep_last);
    if (recent || one->pinned) kept.insert(kept.begin(), *one);
  }
  return kept;
}

// Returns what stays of `all` after Prune. Unlike a job, Prune goes on to apply the rule to the
// later steps that the newest checkpoint does not replace.
Model RetainedByHand(Model all, int keep_last) {
  Model kept;
  while (!all.empty()) {
    const int64_t step = all.back().step;
    std::ranges::copy_if(Retained(all, keep_last), std::back_inserter(kept),
                         [&](const Kept& one) { return one.step <= step; });
    std::erase_if(all, [&](const Kept& one) { return one.step <= step; });
  }
  std::ranges::sort(kept);
  return kept;
}

class History {
 public:
  explicit History(uint32_t seed) : random_(seed) {}

  // Plays kJobs jobs in turn. The last job meets no crash, and must leave nothing but checkpoints.
  void Play() {
    for (int64_t version = 1; version <= kJobs; ++version) {
      const TempFolder folder;
      const std::string root = std::filesystem::canonical(folder / "");
      const Disk disk(root);
      WriteImage(image_, root);
      const Location run = root + "/run";
      Observe(run);
      Live(disk, run, version);
      if (version < kJobs) continue;
      Observe(run);
      // The one extra entry is the link `latest`.
      REQUIRE(FilesIn(run.path()).size() == model_.size() + 1);
    }
  }

  int crashes = 0;

 private:
  int Below(int count) { return static_cast<int>(random_() % count); }

  // Checks the checkpoints that the last job has left, and makes them the model.
  void Observe(const Location& run) {
    Model seen;
    const auto listed = ListCheckpoints(run);
    RequireOk(IgnoreAbsence(listed.status()));
    for (const CheckpointInfo& info : listed.value_or(std::vector<CheckpointInfo>())) {
      REQUIRE(info.damage.empty());
      if (info.condition == Condition::kUnfinished) continue;
      seen.push_back({Ok(VersionAt(run / info.name)), info.label.step, info.pinned});
    }
    REQUIRE(std::ranges::is_sorted(seen));
    if (promised_ || seen != model_) {
      REQUIRE(std::ranges::includes(at_most_, seen));
      REQUIRE(std::ranges::includes(seen, at_least_));
    }
    model_ = seen;
  }

  void Live(const Disk& disk, const Location& run, int64_t version) {
    const bool last = version == kJobs;
    const int keep_last = 1 + Below(3);
    const size_t start = disk.position();
    size_t committed_at = SIZE_MAX;
    at_most_ = model_;
    const bool prunes = !last && !model_.empty() && Below(4) == 0;
    if (prunes) {
      RequireOk(Prune(run, {.keep_last = keep_last}, {.unfinished = Below(2) == 0}).status());
    } else {
      // Steps repeat and go back, as when a script forgets the step that it has resumed at.
      at_most_.push_back({version, Below(5), Below(6) == 0});
      Train(run, keep_last, [&] { committed_at = disk.position(); });
    }
    at_least_ = prunes ? RetainedByHand(at_most_, keep_last) : Retained(at_most_, keep_last);

    const int fate = last ? 0 : Below(3);
    const int events = static_cast<int>(disk.position() - start);
    const size_t cut = fate == 0 ? disk.position() : start + Below(events + 1);
    image_ = fate == 2 ? disk.AfterRandomPowerCut(cut, random_) : disk.AfterKill(cut);
    promised_ = fate == 0 || cut >= committed_at;
    if (fate == 0) at_most_ = at_least_;
    crashes += fate == 0 ? 0 : 1;
  }

  // Runs a job that resumes, and then saves the last checkpoint of `at_most_`.
  void Train(const Location& root, int keep_last, const std::function<void()>& on_commit) {
    Job job(1 + Below(4));
    const bool background = Below(2) == 0;
    const Kept newest = model_.empty() ? Kept() : model_.back();
    const Kept& next = at_most_.back();
    std::vector<int> resumed_right(job.size());
    RequireOk(job.Run([&](int rank) -> absl::Status {
      CheckpointerOptions options{.retention = {.keep_last = keep_last}, .background = background};
      options.callbacks.on_committed = [&](const Label& /*label*/, const SaveReport& /*report*/) {
        if (rank == 0) on_commit();
      };
      options.quiet = true;
      options.comm = job.comm(rank);
      options.run = Quietly();
      SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(root, options));
      State state = Version(0, rank, job.size());
      SK_ASSIGN_OR_RETURN(const ResumeResult resumed, run.Resume(state));
      resumed_right[rank] =
          resumed.step == newest.step && Holds(state, newest.version, rank, job.size()) ? 1 : 0;
      state = Version(next.version, rank, job.size());
      SK_RETURN_IF_ERROR(run.Save(state, next.step, {.pinned = next.pinned}).status());
      return run.Close();
    }));
    REQUIRE(resumed_right == std::vector(job.size(), 1));
  }

  std::mt19937 random_;
  Image image_;
  Model model_;
  // Bounds on the checkpoints that the last job may have left. Unless the job had reported success
  // (`promised_`), it may also have changed nothing.
  Model at_least_;
  Model at_most_;
  bool promised_ = true;
};

TEST_CASE("random histories agree with the model") {
  int crashes = 0;
  for (const uint32_t seed : Seeds()) {
    CAPTURE(seed);
    History history(seed);
    history.Play();
    crashes += history.crashes;
  }
  CHECK(crashes > 0);
}

}  // namespace
}  // namespace shardkeep::testing

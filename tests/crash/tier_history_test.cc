// Tests the local tier in seeded random histories. Jobs run on changing nodes and crash at any
// system call, and nodes are wiped, stay away, and come back with what they had.
#include <set>

#include "crash/disk.h"
#include "crash/seeds.h"
#include "shardkeep/storage/posix_store.h"
#include "support/cluster.h"

namespace shardkeep::testing {
namespace {

class TierHistory {
 public:
  explicit TierHistory(uint32_t seed) : random_(seed) {}

  void Play() {
    // The name of a node's folder depends on the path of the run, so all jobs need the same one.
    // Crashes are simulated, so real syncs would only take time.
    const TempFolder folder("/dev/shm");
    top_ = std::filesystem::canonical(folder / "");
    Shuffle(locals_);
    for (int jobs = 0; jobs < 4; ++jobs) {
      for (const std::string& old : FilesIn(top_)) std::filesystem::remove_all(old);
      const Disk disk(top_);
      WriteImage(image_, top_);
      Live(disk);
    }
  }

  int local_resumes = 0;
  int lost_steps = 0;

 private:
  static constexpr int kNodes = 4;

  int Below(int count) { return static_cast<int>(random_() % count); }

  // Returns the step of the run folder's newest checkpoint, after checking all of them.
  int64_t CheckRunFolder(const std::string& root) const {
    const std::vector<int64_t> steps = StepsIn(root);
    for (const int64_t step : steps)
      RequireOk(saved_.at(step).CheckSavedAt(FolderOfStep(root, step)));
    return steps.empty() ? 0 : steps.back();
  }

  // Chooses the job's nodes and wipes some. Returns how many of the last job's nodes are lost to
  // it.
  int Shuffle(std::vector<Location>& locals) {
    // With a hook, the store never maps a file, so that the Disk sees every write.
    const auto store = MakePosixStore({.intercept = [](auto, const auto&) { return 0; }});
    std::set<int> lost = std::exchange(nodes_, {});
    for (int node = 0; node < kNodes; ++node) {
      const std::string path = top_ + "/node-" + std::to_string(node);
      const bool is_wiped = Below(6) == 0;
      if (is_wiped) {
        std::erase_if(
            image_, [&](const auto& file) { return (top_ + "/" + file.first).starts_with(path); });
      }
      if (Below(4) == 0 && (node + 1 < kNodes || !locals.empty())) continue;
      nodes_.insert(node);
      if (!is_wiped) lost.erase(node);
      locals.insert(locals.end(), Below(4) == 0 ? 2 : 1, {store, path});
    }
    std::ranges::shuffle(locals, random_);
    return static_cast<int>(lost.size());
  }

  void Live(const Disk& disk) {
    const std::string root = top_ + "/run";
    const int64_t durable = CheckRunFolder(root);
    const int mirrors = Below(3);
    TierJob job(root, locals_,
                {.retention = {.keep_last = 1 + Below(2)},
                 .background = Below(3) > 0,
                 .durable_every = 2 + Below(5),
                 .mirrors = mirrors});
    const ResumeResult resumed = Ok(job.Resume([&](int64_t step) { return saved_.at(step); }));
    REQUIRE(resumed.step >= std::max(durable, promised_));
    REQUIRE_FALSE(abandoned_.contains(resumed.step));
    local_resumes += resumed.local && resumed.step > durable ? 1 : 0;
    lost_steps += resumed.lost_step ? 1 : 0;
    job.TakeWarnings();

    const int64_t first = std::ssize(saved_);
    Weights weights = saved_[resumed.step];
    std::vector<std::pair<size_t, int64_t>> promises;
    const size_t start = disk.position();
    for (int saves = 1 + Below(4); saves > 0; --saves) {
      weights.Change(Below(4) == 0 ? "large" : "small");
      saved_.push_back(weights);
      const int64_t step = std::ssize(saved_) - 1;
      REQUIRE(Ok(job.Save(weights, step, {.pinned = Below(10) == 0})).local);
      promises.emplace_back(disk.position(), step);
    }
    RequireOk(Below(5) == 0 ? job.Close() : job.Wait());
    REQUIRE(job.TakeWarnings().empty());

    const size_t cut = start + Below(static_cast<int>(disk.position() - start) + 1);
    image_ = Below(2) == 0 ? disk.AfterRandomPowerCut(cut, random_) : disk.AfterKill(cut);
    promised_ = 0;
    for (const auto& [position, step] : promises) promised_ = position <= cut ? step : promised_;
    for (int64_t step = resumed.step + 1; promised_ > 0 && step < first; ++step)
      abandoned_.insert(step);
    const int spare_nodes = std::min<int>(mirrors, static_cast<int>(nodes_.size()) - 1);
    locals_.clear();
    if (Shuffle(locals_) > spare_nodes) promised_ = 0;
  }

  std::mt19937 random_;
  std::string top_;
  Image image_;
  // The nodes of the next job, and its ranks' folders.
  std::set<int> nodes_;
  std::vector<Location> locals_;
  // The weights of each step. No step is saved twice.
  std::vector<Weights> saved_ = {{{{"large", 70'000}, {"small", 900}}}};
  // The step that the next job must reach: the last one whose save was reported, unless more nodes
  // are lost than it has mirrors.
  int64_t promised_ = 0;
  // The steps that a later job has gone past without them, and has then saved.
  std::set<int64_t> abandoned_;
};

TEST_CASE("the local tier keeps its promises in random histories") {
  int local_resumes = 0;
  int lost_steps = 0;
  for (const uint32_t seed : Seeds()) {
    CAPTURE(seed);
    TierHistory history(seed);
    history.Play();
    local_resumes += history.local_resumes;
    lost_steps += history.lost_steps;
  }
  CHECK(local_resumes > 0);
  CHECK(lost_steps > 0);
}

}  // namespace
}  // namespace shardkeep::testing

// Tests that checkpoints which share files stay whole. In seeded random histories, tensors freeze,
// thaw and go back to earlier numbers, and jobs of different sizes resume, save, prune and crash.
#include "crash/disk.h"
#include "crash/seeds.h"
#include "shardkeep/base/status.h"
#include "support/adapter_run.h"

namespace shardkeep::testing {
namespace {

class SharingHistory {
 public:
  explicit SharingHistory(uint32_t seed) : random_(seed) {}

  void Play() {
    for (int jobs = 0; jobs < 3; ++jobs) {
      const TempFolder folder;
      const std::string root = std::filesystem::canonical(folder / "");
      const Disk disk(root);
      WriteImage(image_, root);
      const int64_t newest = CheckAll(root + "/run");
      REQUIRE(newest >= promised_);
      Live(disk, root + "/run", newest);
    }
  }

  int64_t bytes_reused = 0;

 private:
  int Below(int count) { return static_cast<int>(random_() % count); }

  // Checks that each checkpoint holds what was saved at its step. Returns the newest step.
  int64_t CheckAll(const Location& run) const {
    const auto listed = ListCheckpoints(run);
    RequireOk(IgnoreAbsence(listed.status()));
    int64_t newest = 0;
    for (const CheckpointInfo& info : listed.value_or(std::vector<CheckpointInfo>())) {
      REQUIRE(info.damage.empty());
      if (info.condition == Condition::kUnfinished) continue;
      newest = info.label.step;
      RequireOk(saved_.at(newest).CheckSavedAt(run / info.name));
    }
    return newest;
  }

  void Train(Weights& weights) {
    for (auto& [key, numbers] : weights.tensors) {
      const int fate = Below(key == "large" ? 40 : 12);
      if (fate == 0) thawed_[key] = !thawed_[key];
      if (fate == 1) weights.FlipBit(key, Below(static_cast<int>(numbers.size())));
      if (fate == 2) numbers = saved_[Below(static_cast<int>(saved_.size()))].tensors[key];
      if (thawed_[key]) weights.Change(key);
    }
  }

  void Live(const Disk& disk, const Location& root, int64_t step) {
    if (Below(3) == 0) ranks_ = 1 + Below(2);
    CheckpointerOptions options{.retention = {.keep_last = 1 + Below(3)},
                                .background = Below(2) == 0};
    if (options.background && Below(4) == 0) options.snapshot_memory = 0;
    AdapterRun run(ranks_, root, options);
    Weights weights = saved_.at(step);
    REQUIRE(Ok(run.Resume(weights)) == step);
    promised_ = step;
    const size_t start = disk.position();
    std::vector<std::pair<size_t, int64_t>> promises;
    for (int saves = 1 + Below(6); saves > 0; --saves) {
      Train(weights);
      saved_.push_back(weights);
      step = std::ssize(saved_) - 1;
      bytes_reused += Ok(run.Save(weights, step)).timing.job_bytes_reused;
      promises.emplace_back(disk.position(), step);
      RequireOk(weights.CheckReadFrom(root));
    }
    REQUIRE(run.warned.empty());
    const size_t cut = start + Below(static_cast<int>(disk.position() - start) + 1);
    image_ = Below(2) == 0 ? disk.AfterRandomPowerCut(cut, random_) : disk.AfterKill(cut);
    for (const auto& [position, promise] : promises)
      promised_ = position <= cut ? promise : promised_;
  }

  std::mt19937 random_;
  int ranks_ = 2;
  Image image_;
  // The weights of each step. No step is saved twice.
  std::vector<Weights> saved_ = {
      {{{"large", 70'000}, {"late", 36'000}, {"small", 900}, {"tiny", 5}}}};
  std::map<std::string, bool> thawed_ = {{"late", true}, {"small", true}};
  // The newest step whose save was reported before the last crash.
  int64_t promised_ = 0;
};

TEST_CASE("checkpoints that share files stay whole in random histories") {
  int64_t bytes_reused = 0;
  for (const uint32_t seed : Seeds()) {
    CAPTURE(seed);
    SharingHistory history(seed);
    history.Play();
    bytes_reused += history.bytes_reused;
  }
  CHECK(bytes_reused > 0);
}

}  // namespace
}  // namespace shardkeep::testing

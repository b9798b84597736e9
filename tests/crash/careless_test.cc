// Tests that a careless operator loses no checkpoint and never resumes from the wrong one. Seeded
// random histories are checked against a model that spells out each checkpoint's past.
//
// Jobs skip their resume, start over, roll back, forget their step, run two at once, miss a folder
// in a listing, change the working folder, and follow a copied run or another trainer.
#include <algorithm>
#include <random>
#include <set>

#include "crash/seeds.h"
#include "crash/versions.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;
using Versions = std::set<int64_t>;

constexpr int kActions = 14;

void Add(const Versions& more, Versions& versions) { versions.insert(more.begin(), more.end()); }

struct Past {
  Versions ancestors;
  Versions given_up;
  // `seen` has the checkpoints that this job, or a job that it went on from, found in the run or
  // saved. `heard_of` also has every checkpoint that those checkpoints had heard of.
  Versions seen;
  Versions heard_of;
  int64_t foreign_step = -1;
};

struct Node : Past {
  int64_t step = 0;
  std::string name;
  bool foreign = false;
  bool pinned = false;
};

struct Trainer : Past {
  std::optional<Checkpointer> run;
  int64_t step = 0;
  bool start_over = false;
  // The size of `held_`, the process's loads and saves, when this job last began a resume or had a
  // save refused.
  size_t held_since = 0;
  bool has_place = false;
};

using Tally = std::map<std::string, int>;

class Careless {
 public:
  Careless(uint32_t seed, Tally& tally) : random_(seed), tally_(tally) {
    for (const char* name : {"home0/run", "elsewhere/run", "hidden"})
      fs::create_directories(top_ / name);
  }
  Careless(const Careless&) = delete;
  Careless& operator=(const Careless&) = delete;
  ~Careless() { fs::current_path(start_); }

  void Play() {
    for (int action = 0; action < kActions; ++action) {
      Trainer& trainer = trainers_[Below(4) == 0 ? 1 : 0];
      const int choice = Below(20);
      if (choice == 0) {
        CopyRun();
      } else if (choice == 1) {
        TrainElsewhere();
      } else if (choice == 2) {
        PruneByHand();
      } else {
        // A listing misses one folder, as a stale cache would have it.
        const std::string missed = Below(6) == 0 ? AnyOf(Present()) : "";
        if (!missed.empty()) fs::rename(root() / missed, top_ / "hidden" / missed);
        choice < 8 || !trainer.run ? Start(trainer) : Save(trainer);
        if (!missed.empty()) fs::rename(top_ / "hidden" / missed, root() / missed);
      }
    }
    REQUIRE(fs::is_empty(top_ / "elsewhere/run"));
  }

 private:
  int Below(size_t count) { return static_cast<int>(random_() % count); }
  fs::path root() const { return top_ / ("home" + std::to_string(copies_)) / "run"; }

  Versions Present() const {
    Versions present;
    for (const auto& [version, node] : nodes_) {
      if (fs::exists(root() / node.name)) present.insert(version);
    }
    return present;
  }

  std::string AnyOf(const Versions& versions) {
    return versions.empty() ? ""
                            : nodes_[*std::next(versions.begin(), Below(versions.size()))].name;
  }

  // Returns the checkpoints in `present` that no checkpoint in `present` knows of. `known` picks
  // the kind of knowledge: Past::seen or Past::heard_of.
  Versions Heads(const Versions& present, Versions Past::* known) const {
    Versions heads = present;
    for (const int64_t version : present) {
      const Node& node = nodes_.at(version);
      std::erase_if(heads, [&](int64_t other) {
        return (node.*known).contains(other) ||
               (nodes_.at(other).foreign && nodes_.at(other).step <= node.foreign_step &&
                known == &Past::heard_of);
      });
    }
    return heads;
  }

  void Look(const Versions& present, Past& past) const {
    for (const int64_t version : present) {
      const Node& node = nodes_.at(version);
      if (node.foreign) {
        past.foreign_step = std::max(past.foreign_step, node.step);
        continue;
      }
      past.seen.insert(version);
      past.heard_of.insert(version);
      Add(node.heard_of, past.heard_of);
    }
  }

  void GoOnFrom(int64_t version, Past& past) const {
    if (nodes_.at(version).foreign) return;
    past = nodes_.at(version);
    past.ancestors.insert(version);
  }

  void Start(Trainer& trainer) {
    trainer = Trainer();
    trainer.start_over = Below(5) == 0;
    fs::current_path(root().parent_path());
    trainer.run = Ok(Checkpointer::Open("run", {.retention = {.keep_last = 1 + Below(3)},
                                                .start_over = trainer.start_over,
                                                .background = false,
                                                .quiet = true,
                                                .comm = Communicator::Threads(1)[0],
                                                .run = Quietly()}));
    fs::current_path(top_ / "elsewhere");
    if (Below(4) == 0) return;

    const Versions present = Present();
    std::optional<int64_t> step;
    if (!present.empty() && Below(4) == 0)
      step = nodes_[*std::next(present.begin(), Below(present.size()))].step;
    State state = Version(0, 0, 1);
    trainer.held_since = held_.size();
    const absl::StatusOr<ResumeResult> resumed = trainer.run->Resume(state, {.step = step});
    if (present.empty() && !trainer.start_over && fs::exists(root() / "latest")) {
      return CheckError(resumed.status(), Code::kFailedPrecondition, {"looks like checkpoints"});
    }
    if (!resumed.ok()) {
      CheckError(resumed.status(), Code::kFailedPrecondition, {"in doubt"});
      REQUIRE((!step && Heads(present, &Past::seen).size() > 1));
      ++tally_["doubts"];
      return;
    }
    REQUIRE((resumed->source == ResumeSource::kFresh) == present.empty());
    if (present.empty()) return;

    const auto version = static_cast<int64_t>(NumbersOf(state["w"]).at(0) / 1000);
    REQUIRE(Holds(state, version, 0, 1));
    REQUIRE(resumed->path == root() / nodes_.at(version).name);
    REQUIRE(resumed->step == step.value_or(nodes_[version].step));
    REQUIRE(resumed->step == nodes_[version].step);
    if (!step) {
      REQUIRE(Heads(present, &Past::seen).contains(version));
      for (const int64_t head : Heads(present, &Past::heard_of))
        REQUIRE(nodes_[head].step <= resumed->step);
    }
    held_.push_back(version);
    GoOnFrom(version, trainer);
    Look(present, trainer);
    for (const int64_t later : present) {
      if (!step || !nodes_[later].ancestors.contains(version)) continue;
      trainer.given_up.insert(later);
      Add(nodes_[later].ancestors, trainer.given_up);
    }
    trainer.has_place = true;
    trainer.step = Below(10) == 0 ? 0 : resumed->step;
    ++tally_[nodes_[version].foreign ? "foreign resumes" : step ? "rollbacks" : "resumes"];
  }

  void Save(Trainer& trainer) {
    const Versions before = Present();
    const int64_t version = std::ssize(nodes_) + 1;
    const bool pinned = Below(10) == 0;
    trainer.step += 1 + Below(3);
    Checkpointer& run = *trainer.run;  // NOLINT(bugprone-unchecked-optional-access): Play checks.
    const absl::StatusOr<SaveHandle> saved =
        run.Save(Version(version, 0, 1), trainer.step, {.pinned = pinned});
    const auto is_further = [&](int64_t other) { return nodes_[other].step > trainer.step; };
    if (!saved.ok()) {
      CheckError(saved.status(), Code::kAlreadyExists, {"start_over"});
      REQUIRE(
          (!trainer.has_place && !trainer.start_over && std::ranges::any_of(before, is_further)));
      REQUIRE(Present() == before);
      trainer.held_since = held_.size();
      ++tally_["refusals"];
      return;
    }
    RequireOk(run.Wait());
    const std::string name = fs::path(Ok(saved->Result()).path).filename();
    if (!std::exchange(trainer.has_place, true)) {
      REQUIRE(
          (trainer.start_over || std::ranges::none_of(Heads(before, &Past::heard_of), is_further)));
      // A job that has not resumed continues what its process has last loaded or saved, if
      // anything.
      for (size_t i = held_.size(); !trainer.start_over && i-- > trainer.held_since;) {
        if (!before.contains(held_[i]) || nodes_[held_[i]].foreign) continue;
        GoOnFrom(held_[i], trainer);
        break;
      }
      Look(before, trainer);
    }
    nodes_[version] = {trainer, trainer.step, name, false, pinned};
    held_.push_back(version);
    RequireReplaced(before, {version});
    GoOnFrom(version, trainer);
    Look({version}, trainer);
  }

  // Requires that each checkpoint of `before` that is gone was one that some checkpoint of `heirs`
  // may replace.
  void RequireReplaced(const Versions& before, const Versions& heirs) {
    const Versions after = Present();
    REQUIRE(std::ranges::includes(after, heirs));
    for (const int64_t version : before) {
      if (after.contains(version)) continue;
      const Node& gone = nodes_[version];
      CAPTURE(gone.name);
      REQUIRE((!gone.pinned && !gone.foreign));
      REQUIRE(std::ranges::any_of(heirs, [&](int64_t heir) {
        const Node& node = nodes_[heir];
        return node.ancestors.contains(version) ? gone.step <= node.step
                                                : node.given_up.contains(version);
      }));
      ++tally_["removals"];
    }
  }

  void PruneByHand() {
    const Versions before = Present();
    RequireOk(Prune(root(), {.keep_last = 1 + Below(2)}).status());
    RequireReplaced(before, Present());
  }

  // Moves on to a copy of the run. The copy follows links, so its `latest` is a folder.
  void CopyRun() {
    for (Trainer& trainer : trainers_) trainer = Trainer();
    const fs::path from = root();
    ++copies_;
    fs::create_directories(root());
    for (const fs::path& path : fs::directory_iterator(from)) {
      if (fs::exists(path)) fs::copy(path, root() / path.filename(), fs::copy_options::recursive);
    }
  }

  void TrainElsewhere() {
    const int64_t version = std::ssize(nodes_) + 1;
    foreign_step_ += 1 + Below(8);
    State state = Version(version, 0, 1);
    state["global_step"] = foreign_step_;
    const std::string name = "epoch_" + std::to_string(version) + ".pt";
    RequireOk(Export(state, root() / name, {.run = Quietly()}).status());
    nodes_[version] = {{}, foreign_step_, name, true};
  }

  std::mt19937 random_;
  Tally& tally_;
  const fs::path start_ = fs::current_path();
  const TempFolder folder_;
  const fs::path top_ = fs::canonical(folder_ / "");
  int copies_ = 0;
  int64_t foreign_step_ = 0;
  std::map<int64_t, Node> nodes_;
  std::vector<int64_t> held_;
  std::array<Trainer, 2> trainers_;
};

TEST_CASE("a careless operator loses nothing, and never resumes from the wrong place") {
  Tally tally;
  for (const uint32_t seed : Seeds()) {
    CAPTURE(seed);
    Careless(seed, tally).Play();
  }
  for (const char* event :
       {"resumes", "foreign resumes", "rollbacks", "doubts", "refusals", "removals"}) {
    CAPTURE(event);
    CHECK(tally[event] > 0);
  }
}

}  // namespace
}  // namespace shardkeep::testing

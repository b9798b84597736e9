// Every system call fails in turn, and the power is cut after every one that changes the disk.
#include <algorithm>
#include <atomic>
#include <set>

#include "absl/strings/str_cat.h"
#include "crash/disk.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

constexpr char kPath[] = "a/b/c";
constexpr int kRanks = 2;
// Several sectors for each rank.
constexpr int64_t kElements = 600;

// Version v, from 1, holds 1000 v, 1000 v + 1, ... In a run, it is step v.
State Version(int64_t version, int rank, int ranks = kRanks) {
  return Map{{"w", Counting(Rows({kElements}, ranks), rank, 1000 * static_cast<double>(version))}};
}

absl::StatusOr<int64_t> VersionAt(const Location& location) {
  SK_ASSIGN_OR_RETURN(State state, Read(location, {.run = {.threads = 1}}));
  const Numbers numbers = NumbersOf(state["w"]);
  const auto version = static_cast<int64_t>(numbers.at(0) / 1000);
  if (numbers == NumbersOf(Version(version, 0, 1)["w"])) return version;
  return absl::InternalError("it loads as a mixture");
}

const RunOptions& Quietly() {
  static const RunOptions run{.threads = 1, .on_warning = [](const std::string&) {}};
  return run;
}

// One run of a story on a recording disk, with at most one system call failing.
class Trial {
 public:
  explicit Trial(int failing_call) : failing_call_(failing_call) {}

  // What comes before this is not at stake, and meets no failure.
  void Begin() {
    start_ = disk_.position();
    counting_ = true;
  }

  // For the failures that are part of a story.
  std::function<int(std::string_view call, const std::string& path)> also_fail;

  absl::Status Save(int64_t version, bool background = false) {
    return job_.Run([&](int rank) -> absl::Status {
      const SaveOptions options{
          .overwrite = version > 1, .comm = job_.comm(rank), .run = Quietly()};
      if (background) {
        SK_ASSIGN_OR_RETURN(const SaveHandle handle,
                            SaveAsync(Version(version, rank), path_, options));
        SK_RETURN_IF_ERROR(handle.Result().status());
      } else {
        SK_RETURN_IF_ERROR(shardkeep::Save(Version(version, rank), path_, options).status());
      }
      if (rank == 0) promised_.emplace_back(disk_.position(), version);
      return absl::OkStatus();
    });
  }

  absl::Status SaveInRun(int64_t version, const Retention& retention = {.keep_last = 1}) {
    is_run_ = true;
    return job_.Run([&](int rank) -> absl::Status {
      CheckpointerOptions options{retention, {}};
      options.callbacks.on_committed = [&](const Label& /*label*/, const SaveReport& /*report*/) {
        if (rank == 0) promised_.emplace_back(disk_.position(), version);
      };
      SK_ASSIGN_OR_RETURN(Checkpointer run, Open(rank, options));
      SK_RETURN_IF_ERROR(run.Save(Version(version, rank), version).status());
      return run.Close();
    });
  }

  absl::Status Pin(int64_t version) {
    SK_RETURN_IF_ERROR(job_.Run([&](int rank) -> absl::Status {
      SK_ASSIGN_OR_RETURN(Checkpointer run, Open(rank, {}));
      return run.Pin(version);
    }));
    pinned_from_ = disk_.position();
    return absl::OkStatus();
  }

  const Location& path() const { return path_; }
  const Disk& disk() const { return disk_; }
  bool met_failure() const { return calls_ >= failing_call_; }

  // The first thing that a power cut makes go wrong. Cuts before the failure are another trial's.
  absl::Status CutEverywhere(const Disk::Ignore& ignore = nullptr) {
    std::set<std::tuple<Image, int64_t, bool>> seen;
    for (size_t cut = std::max(start_, failed_at_.load()); cut <= disk_.position(); ++cut) {
      int64_t oldest = 0;
      for (const auto& [position, version] : promised_) oldest = position <= cut ? version : oldest;
      for (const Image& image : disk_.AfterPowerCut(cut, ignore)) {
        if (!seen.emplace(image, oldest, cut >= pinned_from_).second) continue;
        ++images;
        SK_RETURN_IF_ERROR(Within(absl::StrCat("after ", cut, " events"),
                                  Recover(image, oldest, cut >= pinned_from_)));
      }
    }
    return absl::OkStatus();
  }

  int images = 0;

 private:
  absl::StatusOr<Checkpointer> Open(int rank, CheckpointerOptions options) {
    options.quiet = true;
    options.comm = job_.comm(rank);
    options.run = Quietly();
    return Checkpointer::Open(path_, options);
  }

  int Intercept(std::string_view call, const std::string& file) {
    if (const int error = also_fail ? also_fail(call, file) : 0) return error;
    if (!counting_ || ++calls_ != failing_call_) return 0;
    failed_at_ = disk_.position();
    return EIO;
  }

  // What the next job finds. It must get at least the `oldest` version, and leave no litter.
  absl::Status Recover(const Image& image, int64_t oldest, bool pinned) const {
    const Location path(MakeMemoryStore(), kPath);
    for (const auto& [name, bytes] : image) {
      SK_RETURN_IF_ERROR(Ok(path.store().Create(name, 0))->WriteAt(0, AsBytes(bytes)));
    }
    const absl::StatusOr<int64_t> version = VersionAt(path);
    SK_RETURN_IF_ERROR(IgnoreAbsence(version.status()));
    if (version.value_or(0) < oldest) {
      return absl::InternalError(absl::StrCat("version ", oldest, " is lost"));
    }
    if (is_run_) return RecoverRun(path, version.value_or(0), pinned);
    SK_RETURN_IF_ERROR(
        shardkeep::Save(Version(9, 0, 1), path, {.overwrite = true, .run = Quietly()}).status());
    return Ok(path.store().List(kPath)).size() == 2 ? absl::OkStatus()
                                                    : absl::InternalError("litter stays");
  }

  static absl::Status RecoverRun(const Location& path, int64_t newest, bool pinned) {
    SK_ASSIGN_OR_RETURN(Checkpointer run, Checkpointer::Open(path, {.retention = {.keep_last = 1},
                                                                    .background = false,
                                                                    .quiet = true,
                                                                    .run = Quietly()}));
    int pins = 0;
    for (const CheckpointInfo& info : Ok(run.List())) {
      if (info.condition == Condition::kDamaged) return absl::InternalError(info.damage);
      if (info.condition == Condition::kUnfinished) continue;
      SK_ASSIGN_OR_RETURN(const int64_t version, VersionAt(path / info.name));
      if (version != info.label.step) return absl::InternalError("a step has other values");
      pins += info.pinned ? 1 : 0;
    }
    if (pinned && pins == 0) return absl::InternalError("the pin is lost");
    State state = Version(0, 0, 1);
    SK_ASSIGN_OR_RETURN(const ResumeResult resumed, run.Resume(state));
    if (resumed.step != newest) return absl::InternalError("it resumes at another step");
    SK_RETURN_IF_ERROR(run.Save(state, 9).status());
    SK_RETURN_IF_ERROR(run.Close());
    return std::ssize(Ok(path.store().List(kPath))) == 1 + pins
               ? absl::OkStatus()
               : absl::InternalError("litter stays");
  }

  TempFolder folder_;
  std::string root_ = std::filesystem::canonical(folder_ / "");
  Disk disk_{root_};
  Location path_{MakePosixStore({.intercept = std::bind_front(&Trial::Intercept, this)}),
                 root_ + "/" + kPath};
  Job job_{kRanks};
  const int failing_call_;
  bool counting_ = false;
  std::atomic<int> calls_ = 0;
  std::atomic<size_t> failed_at_ = 0;
  size_t start_ = 0;
  bool is_run_ = false;
  // From which position on success had been reported, and for which version.
  std::vector<std::pair<size_t, int64_t>> promised_;
  size_t pinned_from_ = SIZE_MAX;
};

// As if the job were killed just before the first call for which `when` holds.
void Kill(Trial& trial, const std::function<bool(std::string_view, const std::string&)>& when,
          const std::function<absl::Status()>& job) {
  std::atomic<bool> dead = false;
  trial.also_fail = [&](std::string_view call, const std::string& file) {
    if (when(call, file)) dead = true;
    return dead ? EIO : 0;
  };
  REQUIRE_FALSE(job().ok());
  trial.also_fail = nullptr;
}

bool BeforeCommit(std::string_view call, const std::string& file) {
  return call.starts_with("rename") && file.ends_with("index.pb");
}

using Story = std::function<absl::Status(Trial&)>;

const std::map<std::string, Story>& Stories() {
  static const std::map<std::string, Story> stories = {
      {"a first save",
       [](Trial& trial) {
         trial.Begin();
         return trial.Save(1);
       }},
      {"a first save that publishes with a hard link",
       [](Trial& trial) {
         trial.also_fail = [](std::string_view call, const std::string& /*file*/) {
           return call == "renameat2" ? EINVAL : 0;
         };
         trial.Begin();
         return trial.Save(1);
       }},
      {"an overwrite after a killed one",
       [](Trial& trial) {
         RequireOk(trial.Save(1));
         Kill(trial, BeforeCommit, [&] { return trial.Save(2); });
         trial.Begin();
         return trial.Save(3);
       }},
      {"an overwrite in the background",
       [](Trial& trial) {
         RequireOk(trial.Save(1));
         trial.Begin();
         return trial.Save(2, true);
       }},
      {"the first save of a run",
       [](Trial& trial) {
         trial.Begin();
         return trial.SaveInRun(1);
       }},
      {"a save that clears a killed one, and prunes",
       [](Trial& trial) {
         RequireOk(trial.SaveInRun(1));
         Kill(trial, BeforeCommit, [&] { return trial.SaveInRun(2); });
         trial.Begin();
         return trial.SaveInRun(3);
       }},
      {"pruning after a save that was killed before its last sync",
       [](Trial& trial) {
         RequireOk(trial.SaveInRun(1));
         std::atomic<bool> committing = false;
         const auto after_commit = [&](std::string_view call, const std::string& file) {
           if (BeforeCommit(call, file)) committing = true;
           return committing && call == "fsync";
         };
         Kill(trial, after_commit, [&] { return trial.SaveInRun(2); });
         trial.Begin();
         return Prune(trial.path(), {.keep_last = 1}).status();
       }},
      {"pinning",
       [](Trial& trial) {
         RequireOk(trial.SaveInRun(1));
         trial.Begin();
         return trial.Pin(1);
       }},
  };
  return stories;
}

TEST_CASE("the old or the new checkpoint is whole after any failure and any power cut") {
  for (const auto& [name, story] : Stories()) {
    int failures = 0;
    int images = 0;
    for (int failing_call = 1;; ++failing_call) {
      CAPTURE(name, failing_call);
      Trial trial(failing_call);
      const absl::Status outcome = story(trial);
      REQUIRE(trial.disk().LiveImage() == trial.disk().RealImage());
      RequireOk(trial.CutEverywhere());
      images += trial.images;
      failures += outcome.ok() ? 0 : 1;
      if (trial.met_failure()) continue;
      RequireOk(outcome);
      break;
    }
    CAPTURE(name);
    CHECK(failures > 5);
    CHECK(images > failures);
    UNSCOPED_INFO(name << ": " << failures << " failures, " << images << " images");
  }
}

// Which of the product's syncs an event is, by what it syncs and by what happens around it.
std::string PurposeOf(const std::vector<DiskEvent>& events, size_t i) {
  const std::string& path = events[i].path;
  if (path.ends_with(".shard")) return "a shard file";
  if (path.ends_with(".pending")) return "the index";
  if (!path.starts_with(kPath) ||
      (path == kPath && events[i - 1].path.starts_with(path + "/step"))) {
    return "the folders above";
  }
  const DiskEvent& before = events[i - 1];
  const DiskEvent after = i + 1 < events.size() ? events[i + 1] : DiskEvent();
  const bool here = before.path.starts_with(path);
  if (after.call == "rename" && after.path.ends_with(".discarded") &&
      !after.path.starts_with(path)) {
    return "the newest checkpoint, before pruning";
  }
  if (here && before.path.ends_with(".pending") && before.call == "create") return "the ticket";
  if (here && before.path.ends_with(".pending") && before.call == "sync")
    return "the shards' names";
  if (here && (before.path.ends_with("index.pb") || before.path.ends_with(".pending"))) {
    return "the commit";
  }
  if (here && before.path.ends_with("pinned")) return "a pin";
  if (after.path.ends_with(".shard") && after.call == "unlink") return "the tombstone";
  if (after.path.ends_with(".discarded") && after.call == "unlink") return "a removal";
  return "unknown: " + path;
}

TEST_CASE("without any one of the product's syncs, some power cut does harm") {
  std::map<std::string, bool> needed;
  for (const auto& [name, story] : Stories()) {
    Trial trial(INT_MAX);
    RequireOk(story(trial));
    const std::vector<DiskEvent>& events = trial.disk().events();
    std::map<std::string, std::set<size_t>> syncs;
    for (size_t i = 0; i < events.size(); ++i) {
      if (events[i].call == "sync") syncs[PurposeOf(events, i)].insert(i);
    }
    for (const auto& [purpose, left_out] : syncs) {
      needed[purpose] |= !trial.CutEverywhere([&](size_t i) { return left_out.contains(i); }).ok();
    }
  }
  CHECK(needed.size() == 10);
  for (const auto& [purpose, is_needed] : needed) {
    CAPTURE(purpose);
    CHECK(is_needed);
  }
}

}  // namespace
}  // namespace shardkeep::testing

// Tests that saves, exports, pruning and pinning survive failures and power cuts. Every system call
// fails in turn, and the power is cut after every one that changes the disk.
#include <atomic>
#include <set>

#include "absl/strings/match.h"
#include "crash/trial.h"
#include "crash/versions.h"
#include "shardkeep/base/bytes.h"

namespace shardkeep::testing {
namespace {

// Runs `job` as if it were killed just before the first system call for which `when` holds: that
// call and all later ones fail.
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

// Runs `story` once for each of its system calls, with that call as the Trial's chosen call.
// Returns how many of those runs failed.
int Sweep(const Story& story) {
  int failures = 0;
  int images = 0;
  for (int chosen_call = 1;; ++chosen_call) {
    CAPTURE(chosen_call);
    Trial trial(chosen_call);
    const absl::Status outcome = story(trial);
    REQUIRE(trial.disk().LiveImage() == trial.disk().RealImage());
    RequireOk(trial.CutEverywhere());
    images += trial.images;
    failures += outcome.ok() ? 0 : 1;
    if (trial.met_chosen_call()) continue;
    RequireOk(outcome);
    CHECK(images > failures);
    return failures;
  }
}

TEST_CASE("the old or the new checkpoint is whole after any failure and any power cut") {
  for (const auto& [name, story] : Stories()) {
    CAPTURE(name);
    CHECK(Sweep(story) > 5);
  }
}

TEST_CASE("a save that shares a file with the one that it prunes survives them too") {
  const auto story = [](Trial& trial) {
    trial.has_frozen = true;
    RequireOk(trial.SaveInRun(1));
    trial.Begin();
    absl::Status outcome = trial.SaveInRun(2);
    if (!trial.met_chosen_call())
      CHECK(std::ranges::count(trial.disk().events(), "link", &DiskEvent::call) == 1);
    return outcome;
  };
  CHECK(Sweep(story) > 5);
}

TEST_CASE("the old or the new export is whole after any failure and any power cut") {
  for (const Format format : {Format::kTorch, Format::kHuggingFace, Format::kDcp}) {
    for (const std::string before : {"nothing", "an export", "an empty folder"}) {
      if (format == Format::kTorch && before == "an empty folder") continue;
      CAPTURE(ToString(format), before);
      const auto story = [&](Trial& trial) {
        if (before == "an export") RequireOk(trial.Export(1, format));
        if (before == "an empty folder") {
          Store& store = trial.path().store();
          RequireOk(store.Touch((trial.path() / "file").path()));
          RequireOk(store.Remove((trial.path() / "file").path()));
        }
        trial.Begin();
        return trial.Export(2, format);
      };
      CHECK(Sweep(story) > 5);
    }
  }
}

TEST_CASE("a second job may save and prune before any call of the first, and the power be cut") {
  const auto story = [](Trial& trial) {
    RequireOk(trial.SaveInRun(1));
    trial.BeginWithRival(2);
    return trial.SaveInRun(2);
  };
  // The first job fails wherever the second finds its save unfinished.
  CHECK(Sweep(story) > 5);
}

TEST_CASE("a late file of a save that was cleared away is no damage, before any job commits") {
  Trial trial(INT_MAX);
  RequireOk(trial.SaveInRun(1));
  Kill(trial, BeforeCommit, [&] { return trial.SaveInRun(2); });
  const Image before = trial.disk().RealImage();
  const auto shard = std::ranges::find_if(before, [](const auto& file) {
    return absl::StrContains(file.first, "step-000000002") && file.first.ends_with(".shard");
  });
  REQUIRE(shard != before.end());
  Kill(trial, BeforeCommit, [&] { return trial.SaveInRun(3); });
  REQUIRE_FALSE(trial.disk().RealImage().contains(shard->first));

  // A slow rank of the job that saved step 2 finishes its file only now.
  const Location late = trial.path() / shard->first.substr(sizeof kPath);
  RequireOk(Ok(late.store().Create(late.path(), 0))->WriteAt(0, AsBytes(shard->second)));
  CHECK(Ok(VersionAt(trial.path())) == 1);
  RequireOk(trial.SaveInRun(4));
  CHECK(Ok(ListCheckpoints(trial.path())).size() == 1);
}

// Returns the purpose of the sync at events[i], judged by what it syncs and by the events around
// it.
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
  // A tombstone that outlives its save's files is synced again before it goes.
  if (after.path == path && after.call == "sync") return "the tombstone";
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

// Tests that a Checkpointer writes only what has changed, and that each checkpoint is whole anyway.
#include <sys/stat.h>

#include <catch2/generators/catch_generators.hpp>
#include <random>
#include <set>

#include "shardkeep/base/status.h"
#include "shardkeep/storage/posix_store.h"
#include "support/adapter_run.h"
#include "support/run.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;

// Returns the files of a checkpoint that take more than 64 KiB, by their inodes.
std::map<ino_t, std::string> LargeFilesIn(const std::string& folder) {
  std::map<ino_t, std::string> files;
  for (const std::string& file : FilesIn(folder)) {
    struct stat info{};
    REQUIRE(::stat(file.c_str(), &info) == 0);
    if (info.st_size > 64 << 10) files[info.st_ino] = file;
  }
  return files;
}

bool ShareAFile(const std::string& first, const std::string& second) {
  const std::map<ino_t, std::string> others = LargeFilesIn(second);
  return std::ranges::any_of(LargeFilesIn(first),
                             [&](const auto& file) { return others.contains(file.first); });
}

// Flips a bit as a failing disk does, which leaves the file's time alone.
void Rot(const std::string& file, int64_t offset) {
  const auto time = fs::last_write_time(file);
  std::string bytes = FileContents(file);
  bytes[offset] ^= 1;
  WriteContents(file, bytes);
  fs::last_write_time(file, time);
}

struct Incremental {
  static constexpr int64_t kFrozenBytes = 4 * (300'000 + 200'000 + 10);

  // Trains the adapter and saves. Returns the job's bytes that were reused.
  int64_t Step(AdapterRun& run) {
    model.Change("adapter");
    return Ok(run.Save(model, ++step)).timing.job_bytes_reused;
  }

  void CheckWhole(int64_t of_step, const Weights& wanted) const {
    RequireOk(wanted.CheckSavedAt(FolderOfStep(root, of_step)));
  }

  TempFolder folder;
  std::string root = folder / "run";
  Weights model{{{"base", 300'000}, {"adapter", 2'000}, {"head", 200'000}, {"bias", 10}}};
  int64_t step = 0;
};

TEST_CASE_METHOD(Incremental, "once two copies exist, a save writes only what has changed") {
  const auto [background, deferred, room] = GENERATE(table<bool, bool, int64_t>({{false, false, -1},
                                                                                 {true, false, -1},
                                                                                 {true, true, -1},
                                                                                 {true, false, 0},
                                                                                 {true, true, 0}}));
  CheckpointerOptions options{.background = background, .deferred = deferred};
  if (room >= 0) options.snapshot_memory = room;
  options.max_file_size = GENERATE(int64_t{1} << 30, 500'000);
  AdapterRun run(2, root, options);
  std::vector<Weights> saved;
  for (int i = 0; i < 6; ++i) {
    const int64_t reused = Step(run);
    saved.push_back(model);
    CHECK((i < 2 ? reused == 0 : reused >= kFrozenBytes));
    if (i >= 2) CHECK(run.last.timing.job_bytes < 4 * 2'000 * 11 / 10);
    if (i >= 1) CHECK_FALSE(ShareAFile(FolderOfStep(root, step), FolderOfStep(root, step - 1)));
  }
  CHECK(Ok(ListCheckpoints(root)).back().bytes_reused == run.last.timing.job_bytes_reused);
  CHECK(run.logged.back().find(" reused in ") != std::string::npos);
  for (int64_t gone = 1; gone <= 6; ++gone) {
    for (int64_t left = gone; left <= 6; ++left) CheckWhole(left, saved[left - 1]);
    fs::remove_all(FolderOfStep(root, gone));
  }
  CHECK(Step(run) == 0);
  CheckWhole(step, model);
  CHECK(run.warned.empty());
}

TEST_CASE_METHOD(Incremental, "the two newest that retention keeps share no file") {
  const Retention retention = GENERATE(Retention{.keep_last = 1}, Retention{.keep_last = 2},
                                       Retention{.keep_last = 1, .keep_every = 3},
                                       Retention{.keep_best = 1, .metric = "loss"});
  AdapterRun run(1, root, {.retention = retention});
  int sharing_saves = 0;
  for (const double loss : {5, 4, 6, 7, 3, 8, 9, 2, 1, 5}) {
    model.Change("adapter");
    sharing_saves +=
        Ok(run.Save(model, ++step, {.metrics = {{"loss", loss}}})).bytes_reused > 0 ? 1 : 0;
    const std::vector<CheckpointInfo> kept = Ok(ListCheckpoints(root));
    if (kept.size() > 1)
      CHECK_FALSE(ShareAFile(root + "/" + kept.back().name, root + "/" + kept.end()[-2].name));
    CheckWhole(step, model);
  }
  CHECK(sharing_saves >= 6);
}

TEST_CASE_METHOD(Incremental, "a change of one bit anywhere is saved, and so is its undoing") {
  const int keep_last = GENERATE(1, 2);
  AdapterRun run(2, root, {.retention = {.keep_last = keep_last}});
  std::mt19937 random(keep_last);
  for (int i = 0; i < 12; ++i) {
    const std::string key = std::array{"base", "head", "bias"}[i % 3];
    const size_t element = random() % model.tensors[key].size();
    for (int saves = 0; saves < 4; ++saves) {
      if (saves == 2 || saves == 3) model.FlipBit(key, element);
      Step(run);
      CheckWhole(step, model);
    }
  }
  for (int i = 0; i < 4; ++i) Step(run);
  CHECK(Step(run) >= kFrozenBytes - 40);
}

TEST_CASE_METHOD(Incremental, "a small change costs its tensor, and not its file") {
  AdapterRun run(1, root, {.retention = {.keep_last = 1}});
  Step(run);
  model.FlipBit("bias", 3);
  CHECK(Step(run) >= kFrozenBytes);
  CheckWhole(step, model);
}

TEST_CASE_METHOD(Incremental, "a restart goes on sharing, and another world size soon does") {
  for (const int ranks : {2, 2, 3}) {
    AdapterRun run(ranks, root, {.retention = {.keep_last = 2}});
    CHECK(Ok(run.Resume(model)) == step);
    const bool is_same_layout = step > 0 && ranks == 2;
    for (int i = 0; i < 5; ++i) {
      const int64_t reused = Step(run);
      if (is_same_layout || i >= 2) CHECK(reused >= kFrozenBytes);
      CheckWhole(step, model);
    }
  }
}

TEST_CASE_METHOD(Incremental, "a state that keeps changing is saved in format 1") {
  AdapterRun run(2, root);
  for (int i = 0; i < 3; ++i) {
    for (const char* key : {"base", "head", "bias"}) model.Change(key);
    CHECK(Step(run) == 0);
  }
  CHECK(FilesIn(FolderOfStep(root, step)).size() == 3);
  CHECK(FileContents(FolderOfStep(root, step) + "/index.pb").starts_with("\x08\x01"));
}

TEST_CASE_METHOD(Incremental, "a shared file that has gone bad is found, and written afresh") {
  model.tensors["base"].resize(1'000'000, 1);
  AdapterRun run(1, root, {.retention = {.keep_last = 1}, .background = GENERATE(false, true)});
  Step(run);
  Step(run);
  const std::string file = LargeFilesIn(FolderOfStep(root, step)).begin()->second;
  const int64_t size = static_cast<int64_t>(fs::file_size(file));
  int most_saves = 1;
  SECTION("on the disk") {
    Rot(file, size - 100'000);
    most_saves = 5;
  }
  SECTION("in its footer") { Rot(file, size - 30); }
  SECTION("by a write") { WriteContents(file, FileContents(file).replace(size - 100'000, 1, "x")); }
  SECTION("by being cut short") { fs::resize_file(file, size - 1); }
  int saves = 1;
  while (Step(run) > 0 && saves <= most_saves) ++saves;
  CHECK(saves <= most_saves);
  CheckWhole(step, model);
  REQUIRE(run.warned.size() == 1);
  CHECK(run.warned[0].find("is damaged") != std::string::npos);
  CHECK(Step(run) > 0);
}

TEST_CASE_METHOD(Incremental, "after a resume has met damage, no save shares the damaged file") {
  model.tensors["base"].resize(1'000'000, 1);
  Weights before = model;
  {
    AdapterRun run(1, root);
    for (int i = 0; i < 3; ++i) Step(run);
    before = model;
    Step(run);
  }
  Rot(LargeFilesIn(FolderOfStep(root, 4)).begin()->second, 3'900'000);
  AdapterRun run(1, root);
  CHECK(Ok(run.Resume(before)) == 3);
  for (int i = 0; i < 3; ++i) {
    Step(run);
    CheckWhole(step, model);
  }
}

TEST_CASE_METHOD(Incremental, "without links, or with the option off, everything is written") {
  const int error = GENERATE(0, EPERM, EMLINK, EIO);
  const auto refuse = [&](std::string_view call, const std::string& /*path*/) {
    return call == "link" ? error : 0;
  };
  AdapterRun run(2, {MakePosixStore({.intercept = refuse}), root}, {.incremental = error != 0});
  for (int i = 0; i < 4; ++i) CHECK(Step(run) == 0);
  CheckWhole(step, model);
  CHECK(run.warned.empty() == (error != EIO));
}

TEST_CASE_METHOD(Incremental,
                 "neither a removed tensor nor an old value lingers in a shared file") {
  AdapterRun run(1, root, {.retention = {.keep_last = 1}});
  const auto is_anywhere = [&](const std::string& bytes) {
    return std::ranges::any_of(FilesIn(FolderOfStep(root, step)), [&](const std::string& file) {
      return FileContents(file).find(bytes) != std::string::npos;
    });
  };
  model.note = std::string(GENERATE(0, 70'000), ' ') + "a secret";
  model.tensors["private"] = {1234.5, 6789.5};
  const std::array<float, 2> numbers = {1234.5, 6789.5};
  const std::string bits(reinterpret_cast<const char*>(numbers.data()), sizeof numbers);
  for (int i = 0; i < 3; ++i) Step(run);
  REQUIRE((is_anywhere("a secret") && is_anywhere(bits)));
  model.note.replace(model.note.size() - 8, 8, "harmless");
  Step(run);
  CHECK_FALSE(is_anywhere("a secret"));
  model.tensors["public"] = {1, 2};
  model.tensors.erase("private");
  Step(run);
  CHECK_FALSE(is_anywhere(bits));
  CheckWhole(step, model);
}

TEST_CASE_METHOD(Incremental, "a flipped byte of a checkpoint with shared files is never loaded") {
  model = {{{"base", 17'000}, {"adapter", 16}}};
  AdapterRun run(1, root, {.retention = {.keep_last = 1}});
  Step(run);
  REQUIRE(Step(run) > 0);
  const std::string checkpoint = FolderOfStep(root, step);
  for (const std::string& file : FilesIn(checkpoint)) {
    const auto size = static_cast<int64_t>(fs::file_size(file));
    // Every byte of the outdated record, of the footers and of the index, and some of the rest.
    for (int64_t at = 0; at < size;
         at += at < 128 || at >= size - 400 ? 1 : std::min<int64_t>(4099, size - 400 - at)) {
      CAPTURE(file, at);
      Rot(file, at);
      const absl::StatusOr<VerifyReport> report = Verify(checkpoint);
      CHECK((report.ok() ? !report->damage.empty() : absl::IsDataLoss(report.status())));
      const absl::Status loaded = model.CheckReadFrom(checkpoint);
      CHECK((loaded.ok() || absl::IsDataLoss(loaded)));
      Rot(file, at);
    }
  }
  CheckWhole(step, model);
}

}  // namespace
}  // namespace shardkeep::testing

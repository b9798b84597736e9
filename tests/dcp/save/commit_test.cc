// Tests that, whatever fails during a save, the path holds the old checkpoint or the new one,
// whole.
#include <algorithm>
#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <mutex>

#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

using Intercept = decltype(PosixOptions::intercept);

Job::Maker Version(double base) {
  return [=](int rank) { return Map{{"w", Counting(Rows({4}, 2), rank, base)}}; };
}

const Numbers& Old() {
  static const Numbers numbers = {0, 1, 2, 3};
  return numbers;
}
const Numbers& New() {
  static const Numbers numbers = {10, 11, 12, 13};
  return numbers;
}

struct OverOld {
  OverOld() { RequireOk(job.Save(path, Version(0))); }

  Location Through(Intercept intercept) const {
    return {MakePosixStore({.intercept = std::move(intercept)}), path};
  }

  TempFolder root;
  std::string path = root / "run/c";
  Job job{2};
};

TEST_CASE_METHOD(OverOld, "a checkpoint is replaced only on request, and only its own files go") {
  WriteContents(path + "/notes.txt", "mine");
  const std::vector<std::string> before = FilesIn(path);
  CheckError(job.Save(path, Version(10)), Code::kAlreadyExists, {path, "overwrite"});
  CHECK(FilesIn(path) == before);
  RequireOk(job.Save(path, Version(10), {.overwrite = true}));
  CHECK(Saved(path, {"w"}) == New());
  CHECK(FilesIn(path).size() == before.size());
  CHECK(FileContents(path + "/notes.txt") == "mine");

  CheckError(job.Save(path + "/notes.txt", Version(0), {.overwrite = true}), Code::kAlreadyExists,
             {"is a file"});
  WriteContents(root / "dcp/.metadata", "");
  CheckError(job.Save(root / "dcp", Version(0)), Code::kAlreadyExists, {".metadata"});
}

TEST_CASE_METHOD(OverOld, "each system call fails in turn, once or from then on") {
  for (const int error : {EIO, ENOSPC}) {
    for (const bool lasting : {false, true}) {
      int failures = 0;
      for (int n = 1;; ++n) {
        CAPTURE(error, lasting, n);
        std::atomic<int> calls = 0;
        const Location faulty = Through([&](std::string_view, const std::string&) {
          const int call = ++calls;
          return call == n || (lasting && call > n) ? error : 0;
        });
        const absl::Status status = job.Save(faulty, Version(10), {.overwrite = true});
        const Numbers now = Saved(path, {"w"});
        REQUIRE((now == New() || (now == Old() && !status.ok())));
        if (calls < n) break;
        failures += status.ok() ? 0 : 1;
        // Only the removal of old files may fail without failing the save, and the save then warns.
        if (status.ok()) CHECK((FilesIn(path).size() == 3 || job.saves[0].warnings.size() == 1));
        RequireOk(job.Save(path, Version(0), {.overwrite = true}));
      }
      CHECK(failures > 20);
      RequireOk(job.Save(path, Version(0), {.overwrite = true}));
    }
  }
}

TEST_CASE_METHOD(OverOld, "a full disk leaves the old checkpoint and nothing else") {
  const std::vector<std::string> before = FilesIn(path);
  for (const char* victim : {"-00001-", ".pending"}) {
    const Location full = Through([&](std::string_view call, const std::string& file) {
      return call == "pwrite" && file.find(victim) != std::string::npos ? ENOSPC : 0;
    });
    CheckError(job.Save(full, Version(10), {.overwrite = true}), Code::kResourceExhausted,
               {victim, "No space left"});
    CHECK(FilesIn(path) == before);
    CHECK(Saved(path, {"w"}) == Old());
  }
}

TEST_CASE_METHOD(OverOld,
                 "of two jobs that save to one new path, one fails and removes its files") {
  const std::string contested = root / "contested";
  std::once_flag once;
  absl::Status rival;
  const Location slow(MakePosixStore({.intercept =
                                          [&](std::string_view call, const std::string&) {
                                            if (call == "renameat2")
                                              std::call_once(once, [&] {
                                                rival =
                                                    Save(Map{{"w", Of(Old())}}, contested).status();
                                              });
                                            return 0;
                                          }}),
                      contested);
  CheckError(job.Save(slow, Version(10)), Code::kAborted, {"another job"});
  RequireOk(rival);
  CHECK(Saved(contested, {"w"}) == Old());
  CHECK(FilesIn(contested).size() == 2);
}

TEST_CASE_METHOD(OverOld, "a reader that loses a file to an overwrite starts over") {
  // Opening the removed file fails in the usual way (0), or with NFS's ESTALE.
  const int error = GENERATE(0, ESTALE);
  std::once_flag once;
  absl::Status rival;
  const Location racing = Through([&](std::string_view call, const std::string& file) {
    if (call != "open" || !file.ends_with(".shard")) return 0;
    std::call_once(
        once, [&] { rival = Save(Map{{"w", Of(New())}}, path, {.overwrite = true}).status(); });
    return std::filesystem::exists(file) ? 0 : error;
  });
  RequireOk(job.Load(racing, Version(-10)));
  RequireOk(rival);
  CHECK(job.Held("w") == std::vector<Numbers>{{10, 11}, {12, 13}});
}

TEST_CASE("a path that is not shared fails, and nothing is published") {
  const Location disks[] = {{MakeMemoryStore(), "c"}, {MakeMemoryStore(), "c"}};
  Job job(2);
  CheckError(job.Run([&](int rank) { return job.SaveOn(rank, Version(0)(rank), disks[rank]); }),
             Code::kInvalidArgument, {"rank 1", "shared"});
  // A checkpoint that only some ranks see must not pass for none, or the job would start afresh.
  std::vector<State> states(2, Map());
  for (const Location& disk : disks) {
    CheckError(disk.store().List("c").status(), Code::kNotFound);
    RequireOk(Save(Map{{"n", 1}}, disk).status());
    CheckError(job.Run([&](int rank) {
      return job.LoadOn(rank, states[rank], disks[rank], {.mode = LoadMode::kDirect});
    }),
               Code::kAborted, {"not shared"});
  }
}

}  // namespace
}  // namespace shardkeep::testing

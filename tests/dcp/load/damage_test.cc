// Tests what Load and Verify report for checkpoints that are absent, unfinished or damaged.
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;

struct TwoShards {
  explicit TwoShards(int64_t length = 6) : rows(Rows({length}, 2)) {
    RequireOk(Job(2).Save(path, Make(1)));
    files = FilesIn(path);
    std::ranges::stable_partition(files,
                                  [](const std::string& file) { return file.ends_with(".shard"); });
  }

  Job::Maker Make(int base) const {
    return [=, this](int rank) {
      return Map{{"w", Counting(rows, rank, base)}, {"n", base}, {"own", PerRank(base)}};
    };
  }

  // Checks that Load and Verify both report damage, with all of `words` in the message.
  void CheckFound(std::initializer_list<std::string> words) {
    CheckError(job.Load(path, Make(0)), Code::kDataLoss, words);
    CHECK(job.states[0]["n"] == 0);
    const absl::StatusOr<VerifyReport> report = Verify(path);
    if (report.ok()) REQUIRE(report->damage.size() == 1);
    CheckError(report.ok() ? absl::DataLossError(report->damage[0]) : report.status(),
               Code::kDataLoss, words);
  }

  TempFolder root;
  std::string path = root / "c";
  Sharding rows;
  // The paths of rank 0's shard file, rank 1's shard file, and the index.
  std::vector<std::string> files;
  Job job{2};
};

TEST_CASE_METHOD(TwoShards, "an absent or unfinished checkpoint is NotFound") {
  CheckError(job.Load(root / "nothing", Make(0)), Code::kNotFound, {"nothing"});
  fs::remove(files[2]);
  CheckError(job.Load(path, Make(0)), Code::kNotFound, {path, "unfinished"});
  RequireOk(job.Save(path, Make(2)));
}

TEST_CASE_METHOD(TwoShards, "every changed byte is found, and its file named") {
  for (const std::string& file : files) {
    const std::string sound = FileContents(file);
    for (size_t at = 0; at < sound.size(); ++at) {
      CAPTURE(file, at);
      std::string changed = sound;
      changed[at] = static_cast<char>(changed[at] ^ (1 << at % 8));
      WriteContents(file, changed);
      CheckFound({file});
    }
    WriteContents(file, sound);
  }
  RequireOk(job.Load(path, Make(0)));
}

TEST_CASE_METHOD(TwoShards, "a file that is cut, grown, gone or from another save is named") {
  const std::string sound = FileContents(files[1]);
  RequireOk(job.Save(root / "other", Make(2)));
  const std::vector<std::string> others = FilesIn(root / "other");
  const auto other =
      std::ranges::find_if(others, [](const std::string& f) { return f.ends_with("1-0.shard"); });
  for (const std::string& wrong : {sound.substr(1), sound + "x", std::string(),
                                   FileContents(*other), FileContents(files[0])}) {
    WriteContents(files[1], wrong);
    CheckFound({files[1]});
  }
  fs::remove(files[1]);
  CheckFound({files[1], "missing"});
  CHECK_FALSE(StateModified(job.Load(path, Make(0))));
}

TEST_CASE("damage in a tensor names its key, and spares other parts") {
  TwoShards large(4 << 20);
  std::string bytes = FileContents(large.files[1]);
  ++bytes[5 << 20];
  WriteContents(large.files[1], bytes);
  large.CheckFound({large.files[1], "'w'", "checksum"});
  CHECK(StateModified(large.job.Load(large.path, large.Make(0))));
  State start = Map{{"w", DTensor(Zeros({1 << 20}), Sharding::AtOffset({4 << 20}, {2 << 20}))}};
  RequireOk(Load(start, large.path).status());
  CHECK(NumbersOf(start["w"])[0] == 1 + (2 << 20));
}

TEST_CASE_METHOD(TwoShards, "a failing disk is neither damage nor absence") {
  for (const std::string call : {"stat", "open", "pread"}) {
    for (const std::string suffix : {"/c", "index.pb", "1-0.shard"}) {
      if ((call == "stat") != (suffix == "/c")) continue;
      const Location failing(
          MakePosixStore({.intercept =
                              [&](std::string_view made, const std::string& file) {
                                return made == call && file.ends_with(suffix) ? EIO : 0;
                              }}),
          path);
      CheckError(job.Load(failing, Make(0)), Code::kUnavailable, {suffix, "Input/output error"});
      CheckError(Verify(failing).status(), Code::kUnavailable, {suffix});
    }
  }
}

}  // namespace
}  // namespace shardkeep::testing

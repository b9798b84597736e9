// Tests that, whatever fails during an export, the target holds the old export, the new one or
// nothing, and never a part of one.
#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <filesystem>

#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/posix_store.h"
#include "support/job.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;
using Intercept = decltype(PosixOptions::intercept);

struct Exporting {
  // Exports two tensors that count up from `base`. In the Hugging Face format, each rank writes a
  // file.
  absl::Status Write(const Location& location, double base, bool overwrite = false) {
    return job.Run([&](int rank) {
      ExportOptions options{.format = format, .overwrite = overwrite, .comm = job.comm(rank)};
      options.run.on_warning = [&](const std::string& warning) { job.warned.push_back(warning); };
      if (format == Format::kHuggingFace) {
        options.max_file_size = 1;
        options.assets = {{"config.json", "{}"}};
      }
      const State state =
          Map{{"a", Counting(Rows({2}, 2), rank, base)}, {"b", Counting(Rows({2}, 2), rank, base)}};
      return Export(state, location, options).status();
    });
  }

  // Returns the `base` of the export at `location`, or -1 if there is no export.
  static double Version(const Location& location) {
    const absl::StatusOr<State> state = Read(location);
    if (absl::IsNotFound(state.status())) return -1;
    RequireOk(state.status());
    const Numbers numbers = NumbersOf(*state->Find({"a"}));
    REQUIRE(numbers == Numbers{numbers.at(0), numbers.at(0) + 1});
    REQUIRE(NumbersOf(*state->Find({"b"})) == numbers);
    return numbers[0];
  }

  Location Through(Intercept intercept) const {
    return {MakePosixStore({.intercept = std::move(intercept)}), path};
  }

  TempFolder root;
  std::string path = root / "out";
  Format format = Format::kHuggingFace;
  Job job{2};
};

TEST_CASE_METHOD(Exporting, "an export replaces a target only on request") {
  format = GENERATE(Format::kSafetensors, Format::kHuggingFace, Format::kTorch, Format::kDcp);
  for (const Location& location : {Location(path), Location(MakeMemoryStore(), "a/out")}) {
    RequireOk(Write(location, 0));
    CheckError(Write(location, 10), Code::kAlreadyExists, {"out", "overwrite"});
    CHECK(Version(location) == 0);
    RequireOk(Write(location, 10, true));
    CHECK(Version(location) == 10);
    CHECK(Ok(location.store().List(location.Parent().path())) == std::vector<std::string>{"out"});
  }
  CHECK(job.warned.empty());
}

TEST_CASE_METHOD(Exporting, "an overwritten folder keeps what is not the old checkpoint") {
  RequireOk(job.Save(path, [](int /*rank*/) { return Map{{"old", 1}}; }));
  const std::vector<std::string> kept = {".git/HEAD", "adapter_model.safetensors", "vocab.txt"};
  for (const std::string& name : kept) WriteContents(path + "/" + name, name);
  for (const char* name : {"config.json", "model.safetensors"})
    WriteContents(path + "/" + name, "old");
  fs::create_directory_symlink("out", root / "link");
  RequireOk(Write(root / "link/", 10, true));
  CHECK(fs::is_symlink(root / "link"));
  CHECK(Version(path) == 10);
  CHECK(FileContents(path + "/config.json") == "{}");
  for (const std::string& name : kept) CHECK(FileContents(path + "/" + name) == name);
  CHECK(FilesIn(path).size() == kept.size() + 4);
}

TEST_CASE_METHOD(Exporting, "a folder without a checkpoint is filled where it is") {
  fs::create_directory(path);
  const Location mounted = Through([&](std::string_view call, const std::string& to) {
    return call.starts_with("rename") && to == path ? EBUSY : 0;
  });
  const bool has_notes = GENERATE(false, true);
  if (has_notes) {
    WriteContents(path + "/notes", "mine");
    CheckError(Write(mounted, 0), Code::kAlreadyExists);
  }
  RequireOk(Write(mounted, 0, has_notes));
  CHECK(Version(path) == 0);
  CHECK(FilesIn(path).size() == (has_notes ? 5 : 4));
}

TEST_CASE_METHOD(Exporting,
                 "what cannot be swapped or replaced is refused before any data is written") {
  std::atomic<int> writes = 0;
  const Location nfs = Through([&](std::string_view call, const std::string& /*path*/) {
    writes += call == "pwrite" ? 1 : 0;
    return call == "renameat2" ? EINVAL : 0;
  });
  RequireOk(Write(nfs, 0));
  writes = 0;
  CheckError(Write(nfs, 10, true), Code::kUnimplemented, {path, "cannot swap"});
  CHECK(writes == 0);
  CHECK(FilesIn(root / "") == std::vector{path});
  CheckError(Write(path + "/config.json", 10, true), Code::kInvalidArgument, {"is a file"});
  format = Format::kTorch;
  CheckError(Write(path, 10, true), Code::kInvalidArgument, {"is a folder"});
  CHECK(Version(path) == 0);
}

TEST_CASE_METHOD(Exporting, "each system call of an export fails in turn, once or from then on") {
  format = GENERATE(Format::kHuggingFace, Format::kTorch);
  const std::string before = GENERATE("nothing", "empty", "export");
  const bool lasting = GENERATE(false, true);
  for (int n = 1;; ++n) {
    CAPTURE(ToString(format), before, lasting, n);
    for (const std::string& file : FilesIn(root / "")) fs::remove_all(file);
    if (before == "export") RequireOk(Write(path, 0));
    if (before == "empty" && format == Format::kHuggingFace) fs::create_directory(path);
    std::atomic<int> calls = 0;
    const Location faulty = Through([&](std::string_view, const std::string&) {
      const int call = ++calls;
      return call == n || (lasting && call > n) ? ENOSPC : 0;
    });
    const absl::Status status = Write(faulty, 10, before == "export");
    const double now = Version(path);
    REQUIRE((now == 10 || (!status.ok() && now == (before == "export" ? 0 : -1))));
    if (calls < n) break;
    RequireOk(Write(path, 20, true));
    REQUIRE(Version(path) == 20);
    for (const auto& entry : fs::recursive_directory_iterator(root / "")) {
      REQUIRE(entry.path().extension() != ".draft");
    }
  }
}

TEST_CASE_METHOD(Exporting, "an export whose draft another job clears is not published") {
  std::atomic<bool> first = true;
  absl::Status overtaken;
  const Location slow = Through([&](std::string_view call, const std::string& /*path*/) {
    if (call == "pwrite" && first.exchange(false)) {
      overtaken = Export(Map{{"a", Of({10, 11})}, {"b", Of({10, 11})}}, path,
                         {.format = Format::kDcp, .comm = Communicator::Single()})
                      .status();
    }
    return 0;
  });
  CHECK_FALSE(Write(slow, 0, true).ok());
  RequireOk(overtaken);
  CHECK(Version(path) == 10);
}

TEST_CASE("a failed read ends the threads that wait for its CRC") {
  const TempFolder root;
  Job job(1);
  RequireOk(job.Save(root / "c", [](int /*rank*/) { return Map{{"w", Zeros({16 << 20})}}; }));
  std::string shard = FilesIn(root / "c").at(0);
  if (!shard.ends_with(".shard")) shard = FilesIn(root / "c").at(1);
  std::string bytes = FileContents(shard);
  bytes[5 << 20] = 1;
  WriteContents(shard, bytes);
  CheckError(Convert(root / "c", root / "out.pt", {.comm = job.comm(0)}).status(), Code::kDataLoss,
             {"'w'"});
  CHECK(FilesIn(root / "") == std::vector{root / "c"});
}

}  // namespace
}  // namespace shardkeep::testing

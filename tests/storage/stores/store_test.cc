// Tests that every kind of Store keeps the interface's promises. To test another store, add it to
// Kinds and MakeStore. tests/s3/test_bucket.py runs these tests on a bucket.
#include <sys/stat.h>

#include <atomic>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <cstdlib>
#include <thread>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/posix_store.h"
#include "shardkeep/storage/s3_store.h"
#include "shardkeep/storage/store_helpers.h"
#include "support/checks.h"

namespace shardkeep::testing {
namespace {

std::shared_ptr<Store> Lacking(std::vector<std::string> calls) {
  return MakePosixStore(
      {.intercept = [calls = std::move(calls)](std::string_view call, const std::string&) {
        return std::ranges::count(calls, call) > 0 ? EOPNOTSUPP : 0;
      }});
}

const char* Bucket() { return std::getenv("SHARDKEEP_TEST_URL"); }  // NOLINT(concurrency-mt-unsafe)

std::vector<std::string> Kinds() {
  if (Bucket() != nullptr) return {"s3"};
  return {"direct", "buffered", "like NFS", "like FUSE", "interrupted", "memory"};
}

struct Root {
  std::string operator/(const std::string& name) const {
    return Bucket() == nullptr ? folder / name : std::string(Bucket()) + "/" + id + "/" + name;
  }

  TempFolder folder;
  std::string id = IdText(RandomId());
};

std::shared_ptr<Store> MakeStore(const std::string& kind) {
  if (kind == "s3") return Ok(MakeS3Store());
  if (kind == "memory") return MakeMemoryStore();
  if (kind == "like NFS") return Lacking({"renameat2", "fallocate"});
  if (kind == "like FUSE") return Lacking({"renameat2", "fallocate", "link"});
  if (kind == "interrupted") {
    return MakePosixStore({.intercept = [](std::string_view, const std::string&) {
      thread_local bool interrupted = false;
      interrupted = !interrupted;
      return interrupted ? EINTR : 0;
    }});
  }
  return MakePosixStore({.direct_io = kind == "direct"});
}

struct AnyStore {
  std::string Contents(const std::string& path) const {
    const auto file = Ok(store->Open(path));
    return Ok(ReadString(*file, 0, file->size()));
  }

  absl::Status Publish(const std::string& path, const std::string& contents,
                       IfExists if_exists) const {
    const std::string ticket = path + "." + contents;
    SK_RETURN_IF_ERROR(store->Issue(ticket, path));
    absl::Status published = store->Publish(ticket, path, contents, if_exists);
    if (!published.ok()) published.Update(store->Remove(ticket));
    return published;
  }

  std::string kind = GENERATE(from_range(Kinds()));
  std::shared_ptr<Store> store = MakeStore(kind);
  Root root;
};

TEST_CASE_METHOD(AnyStore, "a file holds what threads wrote, at any alignment") {
  CAPTURE(kind);
  // The file is larger than one part of an S3 upload.
  constexpr int64_t kPart = 3 << 20;
  constexpr int64_t kSize = 3 * kPart + 77;
  struct alignas(kIoAlignment) Aligned {
    std::byte bytes[kSize];
  };
  const auto data = std::make_unique<Aligned>();
  for (int64_t i = 0; i < kSize; ++i) data->bytes[i] = static_cast<std::byte>(i % 251);
  const std::span<const std::byte> all(data->bytes);

  const auto file = Ok(store->Create(root / "a/b/file", kSize - 5));
  absl::Status first;
  {
    const std::jthread other([&] { first = file->WriteAt(0, all.first(kPart + 3)); });
    RequireOk(file->WriteAt(2 * kPart, all.subspan(2 * kPart)));
    RequireOk(file->WriteAt(kPart + 3, all.subspan(kPart + 3, kPart - 3)));
  }
  RequireOk(first);
  RequireOk(file->Finish());
  CHECK(Ok(store->Stat(root / "a/b/file")).size == kSize);

  const auto reader = Ok(store->Open(root / "a/b/file"));
  for (const Caching caching : {Caching::kBypass, Caching::kUse}) {
    for (const int64_t offset : {int64_t{0}, int64_t{1}, kIoAlignment, kSize}) {
      const auto read = std::make_unique<Aligned>();
      const std::span<std::byte> out(read->bytes, kSize - offset);
      RequireOk(reader->ReadAt(offset, out, caching));
      CHECK(std::ranges::equal(out, all.subspan(offset)));
    }
    const auto too_much = std::make_unique<Aligned>();
    CheckError(reader->ReadAt(kIoAlignment, too_much->bytes, caching), Code::kDataLoss, {"file"});
  }
}

TEST_CASE_METHOD(AnyStore, "what is absent is NotFound, and can be removed") {
  CAPTURE(kind);
  CheckError(store->Stat(root / "x").status(), Code::kNotFound, {"x"});
  CheckError(store->Open(root / "x").status(), Code::kNotFound, {"x"});
  CheckError(store->List(root / "x").status(), Code::kNotFound, {"x"});
  RequireOk(store->Remove(root / "x"));
}

TEST_CASE_METHOD(AnyStore,
                 "only a replacing publish replaces, and open files keep their contents") {
  CAPTURE(kind);
  const std::string path = root / "new/index";
  RequireOk(Publish(path, "one", IfExists::kFail));
  CheckError(Publish(path, "two", IfExists::kFail), Code::kAlreadyExists);
  if (!store->HoldsObjects()) CheckError(store->Create(path, 0).status(), Code::kAlreadyExists);
  const auto old = Ok(store->Open(path));
  RequireOk(Publish(path, "three", IfExists::kReplace));
  CHECK(Contents(path) == "three");
  CHECK(Ok(ReadString(*old, 0, 3)) == "one");
  CHECK(Ok(store->List(root / "new")) == std::vector<std::string>{"index"});
}

TEST_CASE_METHOD(AnyStore, "a listing is sorted, and one level deep") {
  CAPTURE(kind);
  for (const char* name : {"d/b", "d/sub/c", "d/a", "d/gone", "dd/e"}) {
    RequireOk(Ok(store->Create(root / name, 0))->Finish());
  }
  RequireOk(store->Remove(root / "d/gone"));
  CHECK(Ok(store->List(root / "d")) == std::vector<std::string>{"a", "b", "sub"});
  CHECK(Ok(store->Stat(root / "d/sub")).is_folder);
  CHECK(store->Normalize(root / "d/./sub/") == store->Normalize(root / "d//sub"));
}

TEST_CASE_METHOD(AnyStore, "of racing publishes that may not replace, one wins") {
  CAPTURE(kind);
  // The POSIX store documents that it cannot promise one winner with neither renameat2 nor link.
  if (kind == "like FUSE") return;
  std::atomic<int> winners = 0;
  {
    std::vector<std::jthread> threads(8);
    for (size_t t = 0; t < threads.size(); ++t) {
      threads[t] = std::jthread([&, t] {
        winners += Publish(root / "f/index", std::to_string(t), IfExists::kFail).ok() ? 1 : 0;
      });
    }
  }
  CHECK(winners == 1);
}

TEST_CASE_METHOD(AnyStore, "whoever retires a ticket first stops its publication") {
  CAPTURE(kind);
  for (const IfExists if_exists : {IfExists::kFail, IfExists::kReplace}) {
    RequireOk(store->Issue(root / "f/ticket", root / "f/index"));
    RequireOk(store->Touch(root / "f/ticket"));
    RequireOk(store->Retire(root / "f/ticket", root / "f/tombstone"));
    CheckError(store->Retire(root / "f/ticket", root / "f/tombstone"), Code::kNotFound);
    CheckError(store->Publish(root / "f/ticket", root / "f/index", "x", if_exists),
               Code::kNotFound);
    RequireOk(store->Sync(root / "f"));
    CHECK(Ok(store->List(root / "f")) == std::vector<std::string>{"tombstone"});
  }
}

TEST_CASE_METHOD(AnyStore, "once a ticket is retired, its file is there already or never comes") {
  CAPTURE(kind);
  for (int round = 0; round < 100; ++round) {
    const std::string path = root / ("f/" + std::to_string(round));
    RequireOk(store->Issue(path + ".ticket", path));
    std::jthread publisher(
        [&] { store->Publish(path + ".ticket", path, "x", IfExists::kReplace).IgnoreError(); });
    std::this_thread::sleep_for(std::chrono::microseconds(round * 100));
    RequireOk(IgnoreAbsence(store->Retire(path + ".ticket", path + ".tombstone")));
    const bool was_there = store->Stat(path).ok();
    publisher.join();
    REQUIRE(store->Stat(path).ok() == was_there);
  }
}

TEST_CASE_METHOD(AnyStore, "a file is placed whole, and replaces only on request") {
  CAPTURE(kind);
  for (const std::string& contents : {std::string(), std::string(100'000, 'x')}) {
    const auto file = Ok(store->Create(root / "f/draft", 0));
    RequireOk(file->WriteAt(0, AsBytes(contents)));
    RequireOk(file->Finish());
    const absl::Status placed = store->Place(root / "f/draft", root / "f/file", IfExists::kFail);
    if (!contents.empty()) CheckError(placed, Code::kAlreadyExists);
    RequireOk(contents.empty()
                  ? placed
                  : store->Place(root / "f/draft", root / "f/file", IfExists::kReplace));
    CHECK(Contents(root / "f/file") == contents);
    CHECK(Ok(store->List(root / "f")) == std::vector<std::string>{"file"});
  }
}

TEST_CASE_METHOD(AnyStore, "only an empty folder is removed") {
  CAPTURE(kind);
  RequireOk(store->Touch(root / "f/file"));
  RequireOk(store->RemoveFolder(root / "f"));
  CHECK(Ok(store->ReadLink(root / "f/file")).empty());
  RequireOk(store->Remove(root / "f/file"));
  RequireOk(store->RemoveFolder(root / "f"));
  RequireOk(store->RemoveFolder(root / "f"));
  CheckError(store->Stat(root / "f").status(), Code::kNotFound);
}

TEST_CASE("a named pipe is refused, not waited for") {
  const TempFolder root;
  REQUIRE(::mkfifo((root / "pipe").c_str(), 0600) == 0);
  CheckError(MakePosixStore()->Open(root / "pipe").status(), Code::kInvalidArgument,
             {"regular file"});
}

TEST_CASE("locations that are no path are refused") {
  CheckError(Location("").Validate(), Code::kInvalidArgument, {"empty"});
  CheckError(Location(std::string("a\0b", 3)).Validate(), Code::kInvalidArgument, {"NUL"});
  CheckError(Location("gs://bucket/run").Validate(), Code::kUnimplemented, {"URL"});
}

}  // namespace
}  // namespace shardkeep::testing

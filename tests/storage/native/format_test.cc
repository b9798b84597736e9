// Tests the encoding and validation of the native format's index and footers.
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/proto/index.pb.h"
#include "shardkeep/storage/native/footer.h"
#include "support/checks.h"

namespace shardkeep::testing {
namespace {

std::string Sealed(const proto::Index& index) {
  proto::Index seal;
  seal.set_checksum(Checksum(index.SerializeAsString()));
  return index.SerializeAsString() + seal.SerializeAsString();
}

// A shard file that has only its footer: the data before it cannot be read. Counts the bytes read.
class FooterOnly final : public ReadFile {
 public:
  FooterOnly(int64_t start, std::string footer) : start_(start), footer_(std::move(footer)) {}

  int64_t size() const override { return start_ + std::ssize(footer_); }
  bool IsCached(int64_t /*offset*/, int64_t /*size*/) override { return false; }
  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching /*caching*/) override {
    std::ranges::copy(AsBytes(footer_.substr(offset - start_, out.size())), out.begin());
    bytes_read += std::ssize(out);
    return absl::OkStatus();
  }

  int64_t bytes_read = 0;

 private:
  int64_t start_;
  std::string footer_;
};

TEST_CASE("the checksum is XXH3") { CHECK(Checksum("") == 0x2D06800538D394C2); }

TEST_CASE("a newer index asks for an upgrade, and a damaged one does not") {
  proto::Index index;
  index.set_format_version(kFormatVersion);
  RequireOk(DecodeIndex(Sealed(index)).status());
  index.add_required_features("zstd");
  CheckError(DecodeIndex(Sealed(index)).status(), Code::kUnimplemented, {"'zstd'", "Upgrade"});
  index.set_format_version(kFormatVersion + 1);
  CheckError(DecodeIndex(Sealed(index)).status(), Code::kUnimplemented, {"version 3", "Upgrade"});

  std::string bytes = EncodeIndex({});
  ++bytes[1];
  CheckError(DecodeIndex(bytes).status(), Code::kDataLoss, {"checksum"});
  CheckError(DecodeIndex("").status(), Code::kDataLoss);
}

TEST_CASE("a file table out of order or with impossible sizes is damage") {
  const auto decode = [](std::vector<ShardFile> files) {
    return DecodeIndex(EncodeIndex({.files = std::move(files)})).status();
  };
  RequireOk(decode({{0, 0, 9, 1}, {0, 4, 9, 1}, {2, 0, 9, 0}}));
  CheckError(decode({{1, 0, 9, 1}, {0, 0, 9, 1}}), Code::kDataLoss);
  CheckError(decode({{0, 0, 9, 10}}), Code::kDataLoss);
  CheckError(decode({{-1, 0, 9, 1}}), Code::kDataLoss);
}

TEST_CASE("files are cut between entries, never within one") {
  std::vector<Record> records = {{.entry = 1, .size = 10},
                                 {.entry = 2, .size = 10},
                                 {.entry = 4, .size = 90},
                                 {.entry = 4, .size = 90},
                                 {.entry = 5, .size = 1}};
  const std::vector<FilePlan> files = PlanFiles(3, records, 100);
  REQUIRE(files.size() == 3);
  CHECK(files[0].file.data_size == 74);
  CHECK(files[1].file.first_entry == 4);
  CHECK(files[1].file.data_size == 218);
  CHECK(files[2].records[0].offset == 0);
}

TEST_CASE("a large footer is read in parts") {
  std::vector<Record> records(100'000);
  for (int i = 0; i < std::ssize(records); ++i) records[i] = {i / 3, 0, Box{{i}, {1}}, kBlockSize};
  FilePlan plan = PlanFiles(0, records, INT64_MAX).at(0);
  std::vector<uint64_t> checksums(records.size());
  checksums[50'000] = 42;
  FooterOnly file(plan.file.data_size, EncodeFooter(7, checksums, plan));

  const auto footer = Ok(FooterReader::Open(file, 7, plan.file));
  CHECK(Ok(footer->Find(file, 10'000, 0, {30'001}))->offset == 30'001 * kBlockSize);
  CHECK(Ok(footer->Find(file, 10'000, 0, {5})) == nullptr);
  CHECK(Ok(footer->ChecksumOf(file, 50'000)) == 42);
  CHECK(file.bytes_read < (plan.file.size - plan.file.data_size) / 10);
  CHECK(Ok(footer->AllRecords(file)).size() == records.size());
  CheckError(FooterReader::Open(file, 8, plan.file).status(), Code::kDataLoss, {"another save"});
}

}  // namespace
}  // namespace shardkeep::testing

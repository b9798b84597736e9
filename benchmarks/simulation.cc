#include "simulation.h"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <fstream>

#include "resident.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/channel.h"
#include "shardkeep/dcp/comm/payload.h"
#include "shardkeep/storage/foreign/compression.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/native/footer.h"

namespace shardkeep::bench {
namespace {

constexpr uint64_t kSaveId = 1;

int64_t AllocatedBytes() {
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

// Returns the plan of the shard file of `writer`, and sets `footer` to that file's footer.
FilePlan HollowFile(const Catalog& catalog, int writer, std::string& footer) {
  std::vector<Record> records;
  for (const auto& [entry, box] : WritesOf(catalog, writer)) {
    records.push_back({entry, 0, box, box.Volume() * SizeOf(DType::kFloat32)});
  }
  FilePlan plan = PlanFiles(writer, records, INT64_MAX).at(0);
  footer =
      EncodeFooter(kSaveId, std::vector<uint64_t>(CeilDiv(plan.file.data_size, kBlockSize)), plan);
  return {plan.file};
}

}  // namespace

Meter::Meter() {
  ::malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << "5";
  resident_ = StatusBytes("VmRSS:");
  allocated_ = AllocatedBytes();
  start_ = std::chrono::steady_clock::now();
}

double Meter::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

int64_t Meter::peak_bytes() const { return StatusBytes("VmHWM:") - resident_; }
int64_t Meter::held_bytes() const { return AllocatedBytes() - allocated_; }

absl::StatusOr<Sent> Sent::Of(std::string payload, int ranks) {
  if (!IsCompressed(std::ssize(payload), ranks)) return Sent{std::move(payload)};
  SK_ASSIGN_OR_RETURN(payload, Compress(payload));
  return Sent{std::move(payload), true};
}

absl::StatusOr<std::string> Sent::Received() const {
  if (!compressed) return bytes;
  return Unpack(*FileOf(bytes), {{0, std::ssize(bytes)}, Compression::kZstd}, kLargestUnpacked);
}

absl::StatusOr<Arrivals> Arrivals::Of(int ranks, absl::FunctionRef<std::string(int)> payload_of) {
  const std::function<absl::StatusOr<std::string>(int)> bundle_of =
      [&](int rank) -> absl::StatusOr<std::string> {
    std::vector<std::string> parts = {BundleOf(payload_of(rank))};
    for (const RankTree tree(rank, ranks); const int child : tree.children()) {
      SK_ASSIGN_OR_RETURN(parts.emplace_back(), bundle_of(child));
    }
    return JoinBundles(parts);
  };
  Arrivals arrivals{{{BundleOf(payload_of(0))}}};
  for (const RankTree tree(0, ranks); const int child : tree.children()) {
    SK_ASSIGN_OR_RETURN(std::string bundle, bundle_of(child));
    SK_ASSIGN_OR_RETURN(arrivals.bundles.emplace_back(), Sent::Of(std::move(bundle), ranks));
  }
  return arrivals;
}

absl::StatusOr<Grouped<std::string>> Arrivals::Open() const {
  std::vector<std::string> parts;
  for (const Sent& bundle : bundles) {
    SK_ASSIGN_OR_RETURN(parts.emplace_back(), bundle.Received());
  }
  SK_ASSIGN_OR_RETURN(std::string joined, JoinBundles(parts));
  return OpenBundle(joined);
}

int64_t Arrivals::bytes() const {
  int64_t sum = 0;
  for (const Sent& bundle : std::span(bundles).subspan(1)) sum += std::ssize(bundle.bytes);
  return sum;
}

absl::StatusOr<int64_t> BytesToAnnounce(std::string answer, int ranks) {
  SK_ASSIGN_OR_RETURN(const Sent sent, Sent::Of(std::move(answer), ranks));
  return std::ssize(sent.bytes) * std::ssize(RankTree(0, ranks).children());
}

// Each row starts as a copy of rank 0's, enlarged to more than a rank's share of the bytes.
// WriteHollow corrects the rows of the files that it writes.
Index HollowIndex(const Catalog& catalog, std::string encoded) {
  std::string footer;
  ShardFile row = HollowFile(catalog, 0, footer).file;
  for (const Entry& entry : catalog.entries) {
    row.size += entry.bytes() / catalog.world_size;
    row.data_size += entry.bytes() / catalog.world_size;
  }
  Index index{kSaveId, std::move(encoded), std::vector(catalog.world_size, row)};
  for (int rank = 0; rank < catalog.world_size; ++rank) index.files[rank].rank = rank;
  return index;
}

absl::Status WriteHollow(const Location& folder, const Catalog& catalog, Index index,
                         const std::set<int>& writers) {
  std::vector<std::string> names = {kIndexName};
  for (const int writer : writers) {
    std::string footer;
    const ShardFile& row = index.files[writer] = HollowFile(catalog, writer, footer).file;
    const std::string path = (folder / names.emplace_back(ShardName(kSaveId, row))).path();
    SK_RETURN_IF_ERROR(folder.store().Remove(path));
    SK_ASSIGN_OR_RETURN(const auto file, folder.store().Create(path, 0));
    SK_RETURN_IF_ERROR(file->WriteAt(row.data_size, AsBytes(footer)));
    SK_RETURN_IF_ERROR(file->Finish());
  }
  SK_RETURN_IF_ERROR(IssueTicket(folder, index.save_id));
  SK_RETURN_IF_ERROR(PublishIndex(folder, index, IfExists::kReplace));
  for (const std::string& name : names) {
    const int file = ::open((folder / name).path().c_str(), O_RDONLY);
    ::posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    ::close(file);
  }
  return absl::OkStatus();
}

}  // namespace shardkeep::bench

#include "shardkeep/dcp/save/increment.h"

#include <algorithm>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/save/shared_file.h"

namespace shardkeep {
namespace {

using Findings = std::vector<std::optional<SaveHistory::Finding>>;

// A file is reused only if at most this fraction of it is outdated.
constexpr int64_t kOutdatedShare = 8;
// Settled records get a file only if they come to this fraction of the others that are written.
constexpr int64_t kSettledShare = 16;
// A rank takes over this many files at most, besides those that `max_file_size` has filled.
constexpr size_t kMostSmallFiles = 16;

// Takes over the files of the donors' source, one after the other.
class Adoption {
 public:
  Adoption(const Increment::Context& context, const Findings& findings)
      : context_(context),
        findings_(findings),
        is_reused_(findings.size()),
        is_hidden_(findings.size()) {}

  absl::Status Run() {
    const Donors& donors = context_.commit.donors();
    const auto is_hashed = [](const auto& finding) { return finding.has_value(); };
    if (donors.source.empty() || std::ranges::none_of(findings_, is_hashed))
      return absl::OkStatus();
    const Location folder = context_.commit.folder().Parent() / donors.source;
    absl::StatusOr<SaveHistory::Files> files = context_.history.FilesOf(folder, context_.rank);
    if (!files.ok() || !Narrow(files->rows)) return absl::OkStatus();
    for (const Record& record : context_.output.records) {
      by_place_[{record.entry, record.part, record.box}] = &record - context_.output.records.data();
    }
    next_number_ = static_cast<int>(files->rows.size());
    // A reader looks in the last file first, so a record hides those of the files before it.
    for (int number = next_number_; number-- > 0;) {
      const ShardFile& row = files->rows[number];
      const absl::Status status = Try(folder, files->save_id, row, number);
      if (context_.workers.cancelled()) return Cancelled();
      context_.workers.Tick();
      if (status.ok() || absl::IsNotFound(status) || absl::IsUnimplemented(status)) continue;
      const std::string path = Quoted((folder / ShardName(files->save_id, row)).path());
      context_.commit.Warn(
          absl::IsDataLoss(status)
              ? absl::StrCat(path, " is damaged: ", status.message(),
                             ". This save writes its tensors afresh. `shardkeep verify --all` "
                             "shows which earlier checkpoints share the file")
              : absl::StrCat("the tensors of ", path, " are written afresh: ", status.message()));
    }
    return absl::OkStatus();
  }

  bool is_reused(size_t record) const { return is_reused_[record]; }
  bool has_reused() const { return std::ranges::count(is_reused_, true) > 0; }
  // Returns a number for the names of new files that no file which was tried has.
  int next_number() const { return next_number_; }

 private:
  // Leaves in `rows` the files that the save may take. Returns false if it may take none.
  bool Narrow(std::vector<ShardFile>& rows) const {
    std::erase_if(rows, [](const ShardFile& row) { return row.origin == 0; });
    for (const std::string& name : context_.commit.donors().avoided) {
      if (rows.empty()) break;
      const auto other =
          context_.history.FilesOf(context_.commit.folder().Parent() / name, context_.rank);
      if (absl::IsNotFound(other.status()) || absl::IsDataLoss(other.status())) continue;
      if (!other.ok()) return false;
      std::erase_if(rows, [&](const ShardFile& row) {
        return std::ranges::any_of(other->rows, std::bind_front(&ShardFile::IsSharedWith, row));
      });
    }
    const auto is_small = [&](const ShardFile& row) {
      return row.data_size < context_.max_file_size / 2;
    };
    while (std::cmp_greater(std::ranges::count_if(rows, is_small), kMostSmallFiles)) {
      rows.erase(std::ranges::min_element(rows, {}, &ShardFile::data_size));
    }
    return !rows.empty();
  }

  // Returns by how many entries the file's records have moved, going by the largest of them.
  int FindShift(const SharedFile& file) const {
    if (file.records().empty()) return 0;
    const Record& largest = *std::ranges::max_element(file.records(), {}, &Record::size);
    std::optional<int> nearest;
    for (size_t i = 0; i < findings_.size(); ++i) {
      const std::optional<SaveHistory::Finding>& finding = findings_[i];
      if (!finding || finding->hash != largest.hash) continue;
      const int shift = context_.output.records[i].entry - largest.entry;
      if (!nearest || std::abs(shift) < std::abs(*nearest)) nearest = shift;
    }
    return nearest.value_or(0);
  }

  // Takes the file `row` over as the rank's file `number`, if enough of it is up to date.
  absl::Status Try(const Location& folder, uint64_t save_id, const ShardFile& row, int number) {
    SK_ASSIGN_OR_RETURN(SharedFile file, SharedFile::Open(folder, save_id, row));
    std::vector<size_t> current;
    std::vector<size_t> outdated;
    int64_t outdated_bytes = 0;
    const int shift =
        file.catalog_checksum() == context_.catalog_checksum ? -row.entry_shift : FindShift(file);
    for (const Record& stored : file.records()) {
      const auto found = by_place_.find(Place(stored.entry + shift, stored.part, stored.box));
      if (found == by_place_.end()) return absl::OkStatus();
      const size_t i = found->second;
      if (context_.output.records[i].size != stored.size) return absl::OkStatus();
      const std::optional<SaveHistory::Finding>& finding = findings_[i];
      if (!is_hidden_[i] && finding && finding->hash == stored.hash) {
        current.push_back(i);
        continue;
      }
      // Nothing may linger in a checkpoint but earlier numbers of a tensor that it still has.
      if (!context_.output.of_tensor[i] || file.catalog_checksum() != context_.catalog_checksum)
        return absl::OkStatus();
      outdated.push_back(i);
      outdated_bytes += stored.size;
    }
    if (current.empty() || outdated_bytes > row.data_size / kOutdatedShare) return absl::OkStatus();

    ShardFile own = row;
    own.first_entry = number;
    own.entry_shift += shift;
    own.entries = {row.entries.start + shift, row.entries.stop + shift};
    SK_ASSIGN_OR_RETURN(own.checked, file.Adopt(context_.commit.PathOf(own), context_.workers));
    context_.commit.AddReused(own);
    for (const size_t i : current) is_reused_[i] = is_hidden_[i] = true;
    for (const size_t i : outdated) is_hidden_[i] = true;
    return absl::OkStatus();
  }

  using Place = std::tuple<int, int, Box>;

  const Increment::Context& context_;
  const Findings& findings_;
  // The position in the output of the record with an entry, a part and a box.
  absl::flat_hash_map<Place, size_t> by_place_;
  // For each record: whether a file that was taken over supplies it, and whether such a file has
  // any version of it.
  std::vector<bool> is_reused_;
  std::vector<bool> is_hidden_;
  int next_number_ = 0;
};

// For a job's first save, which knows nothing of its own: if the run's last checkpoint has hashes
// of the same records, only those that still have their hashes count as settled.
void LearnFromLast(const Increment::Context& context, Findings& findings) {
  const Donors& donors = context.commit.donors();
  const std::string& name = donors.avoided.empty() ? donors.source : donors.avoided[0];
  if (name.empty()) return;
  const Location folder = context.commit.folder().Parent() / name;
  const absl::StatusOr<SaveHistory::Files> files = context.history.FilesOf(folder, context.rank);
  if (!files.ok()) return;
  absl::flat_hash_set<uint64_t> hashes;
  for (const ShardFile& row : files->rows) {
    if (row.origin == 0) continue;
    const absl::StatusOr<SharedFile> file = SharedFile::Open(folder, files->save_id, row);
    if (!file.ok() || file->catalog_checksum() != context.catalog_checksum) return;
    for (const Record& record : file->records()) hashes.insert(record.hash.low);
  }
  for (std::optional<SaveHistory::Finding>& finding : findings) {
    if (finding && !hashes.empty()) finding->is_settled = hashes.contains(finding->hash.low);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Increment>> Increment::Make(const Context& context) {
  const std::vector<Record>& all = context.output.records;
  const bool is_first = context.history.is_blank();
  SK_ASSIGN_OR_RETURN(Findings findings,
                      context.history.Examine(context.output, context.source, context.workers));
  if (is_first) LearnFromLast(context, findings);
  Adoption adoption(context, findings);
  SK_RETURN_IF_ERROR(adoption.Run());

  std::unique_ptr<Increment> increment(new Increment);
  std::vector<const Record*>& rest = increment->originals_;
  const auto finding_of = [&](const Record* record) {
    return findings[record - all.data()].value_or(SaveHistory::Finding());
  };
  const auto is_settled = [&](const Record* record) { return finding_of(record).is_settled; };
  int64_t settled_bytes = 0;
  int64_t other_bytes = 0;
  for (size_t i = 0; i < all.size(); ++i) {
    if (adoption.is_reused(i)) continue;
    rest.push_back(&all[i]);
    (is_settled(&all[i]) ? settled_bytes : other_bytes) += all[i].size;
  }
  const bool sets_apart = settled_bytes >= std::max(kLeastShared, other_bytes / kSettledShare);
  if (!sets_apart && !adoption.has_reused()) return nullptr;

  const auto settled =
      sets_apart ? std::ranges::stable_partition(rest, is_settled).begin() - rest.begin() : 0;
  increment->records_.reserve(rest.size());
  for (const Record* original : rest) {
    increment->records_.emplace_back(*original).hash = finding_of(original).hash;
  }
  const std::span<Record> records = increment->records_;
  std::vector<FilePlan>& files = increment->files_;
  files = PlanFiles(context.rank, records.first(settled), context.max_file_size);
  for (FilePlan& plan : files) plan.catalog_checksum = context.catalog_checksum;
  std::ranges::move(PlanFiles(context.rank, records.subspan(settled), context.max_file_size),
                    std::back_inserter(files));
  for (int number = adoption.next_number(); FilePlan& plan : files)
    plan.file.first_entry = number++;
  increment->ReadFrom(context.source);
  return increment;
}

void Increment::ReadFrom(RecordSource source) {
  const auto translate = [this](std::span<const Fragment> fragments) {
    std::vector<Fragment> originals(fragments.begin(), fragments.end());
    for (Fragment& fragment : originals) fragment.record = &OriginalOf(*fragment.record);
    return originals;
  };
  source_.device = source.device;
  source_.fill = [translate, fill = std::move(source.fill)](auto fragments, Reuse reuse) {
    return fill(translate(fragments), reuse);
  };
  source_.fetch = [translate, fetch = std::move(source.fetch)](auto fragments, Copier& copier) {
    return fetch(translate(fragments), copier);
  };
}

}  // namespace shardkeep

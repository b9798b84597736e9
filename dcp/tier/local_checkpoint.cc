#include "shardkeep/dcp/tier/local_checkpoint.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/save/shared_file.h"
#include "shardkeep/proto/calls.pb.h"
#include "shardkeep/storage/run/run_folder.h"

namespace shardkeep {
namespace {

using Numbers = std::vector<int64_t>;

absl::Status Incomplete(const std::string& reason) {
  return Tagged(absl::DataLossError(reason), kIncompleteTag);
}

// Collective. Returns the checkpoint's index, from a node that has a sound one. Sets its `pinned`
// and `exported` if any node has the file for that.
absl::StatusOr<Index> ShareIndex(Operation& operation, bool reads, LocalCheckpoint& checkpoint) {
  const Location& folder = checkpoint.folder;
  absl::StatusOr<Index> own = absl::NotFoundError("");
  const int64_t bid = operation.size() - operation.rank();
  const auto look = [&]() -> absl::StatusOr<Numbers> {
    if (!reads) return Numbers(3);
    own = ReadIndex(folder);
    const auto has = [&](const char* file) {
      return folder.store().Stat((folder / file).path()).ok() ? 1 : 0;
    };
    return Numbers{own.ok() && own->run ? bid : 0, has(kPinName), has(kExportMarkName)};
  };
  SK_ASSIGN_OR_RETURN(const Numbers seen, operation.WorkWithResult(look));
  SK_ASSIGN_OR_RETURN(const Numbers best, operation.Greatest(seen));
  if (best.at(0) == 0) return Incomplete("no node has its index");
  checkpoint.pinned = best.at(1) != 0;
  checkpoint.exported = best.at(2) != 0;
  std::vector<std::string> given;
  if (best[0] == bid) given.push_back(EncodeIndex(*own));
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> shared, operation.Collect(given));
  return DecodeIndex(shared.at(0));
}

// Returns the ranks whose files this rank has all of, and with `check` has found sound.
absl::StatusOr<Numbers> WritersHeld(const LocalCheckpoint& checkpoint, bool check,
                                    Workers& workers) {
  std::map<int, int64_t> sound;
  for (const LocalCopy& copy : checkpoint.copies) {
    if (!check || checkpoint.Check(copy, workers).ok()) ++sound[copy.row.rank];
    if (workers.cancelled()) return Cancelled();
  }
  Numbers writers;
  for (const auto& [writer, count] : sound) {
    if (count ==
        std::ssize(std::ranges::equal_range(checkpoint.rows, writer, {}, &ShardFile::rank)))
      writers.push_back(writer);
  }
  return writers;
}

// Returns, for each writer in turn, the number of its holders and then those holders. `held` has
// each rank's WritersHeld. The holder that serves the fewest bytes so far comes first.
absl::StatusOr<Numbers> ListHolders(const std::vector<ShardFile>& rows,
                                    const std::vector<Numbers>& held, bool checked) {
  const size_t writers = rows.empty() ? 0 : rows.back().rank + 1;
  std::vector<Numbers> holders(writers);
  for (size_t rank = 0; rank < held.size(); ++rank) {
    for (const int64_t writer : held[rank]) holders.at(writer).push_back(static_cast<int>(rank));
  }
  Numbers bytes(writers);
  for (const ShardFile& row : rows) bytes[row.rank] += row.size;
  Numbers served(held.size());
  Numbers flat;
  std::vector<int> lost;
  for (size_t writer = 0; writer < writers; ++writer) {
    Numbers& ranks = holders[writer];
    std::ranges::stable_sort(ranks, {}, [&](int64_t rank) { return served[rank]; });
    if (!ranks.empty()) served[ranks[0]] += bytes[writer];
    if (ranks.empty() && bytes[writer] > 0) lost.push_back(static_cast<int>(writer));
    flat.push_back(std::ssize(ranks));
    flat.insert(flat.end(), ranks.begin(), ranks.end());
  }
  if (lost.empty()) return flat;
  return Incomplete(absl::StrCat("no node has ", checked ? "a sound copy of " : "", "what ",
                                 RankList(lost), " wrote"));
}

}  // namespace

absl::StatusOr<LocalCheckpoint> LocalCheckpoint::Open(Operation& operation, const TierFolder& tier,
                                                      const Nodes& nodes, const std::string& name) {
  LocalCheckpoint checkpoint{tier.path() / name};
  const Location& folder = checkpoint.folder;
  const bool is_usable = folder.store().MakePrivate(tier.path().path()).ok();
  SK_ASSIGN_OR_RETURN(
      Index index,
      ShareIndex(operation, is_usable && nodes.IsLeader(operation.rank()), checkpoint));
  checkpoint.save_id = index.save_id;
  checkpoint.rows = std::move(index.files);
  checkpoint.run = std::make_shared<RunRecord>(index.run.value_or(RunRecord()));
  checkpoint.catalog = std::make_shared<std::string>(std::move(index.catalog));
  if (!is_usable) return checkpoint;

  const std::vector<int>& beside = nodes.Beside(operation.rank());
  SK_RETURN_IF_ERROR(operation.Work([&] {
    const auto names = folder.store().List(folder.path()).value_or(std::vector<std::string>());
    for (const ShardFile& row : checkpoint.rows) {
      const std::string file = ShardName(checkpoint.save_id, row);
      if (beside[row.rank % beside.size()] != operation.rank() ||
          !std::ranges::binary_search(names, file))
        continue;
      auto opened = folder.store().Open((folder / file).path());
      if (opened.ok() && (*opened)->size() == row.size)
        checkpoint.copies.push_back({row, *std::move(opened)});
    }
    return absl::OkStatus();
  }));
  return checkpoint;
}

absl::Status LocalCheckpoint::Check(const LocalCopy& copy, Workers& workers) const {
  const auto check = [&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(const auto footer, FooterReader::Open(*copy.file, save_id, copy.row));
    SK_RETURN_IF_ERROR(footer->AllRecords(*copy.file).status());
    return CheckData(*copy.file, *footer, {0, copy.row.data_size}, workers);
  };
  absl::Status status = check();
  if (!absl::IsDataLoss(status)) return status;
  return Within(Quoted((folder / ShardName(save_id, copy.row)).path()) + " is damaged", status);
}

absl::StatusOr<std::vector<CheckpointInfo>> SurveyNodes(Operation& operation,
                                                        const TierFolder& tier,
                                                        const Nodes& nodes) {
  using Infos = std::vector<CheckpointInfo>;
  proto::LocalListing own;
  SK_RETURN_IF_ERROR(operation.Work([&] {
    // A node that cannot be listed counts as lost.
    if (!nodes.IsLeader(operation.rank())) return absl::OkStatus();
    for (const CheckpointInfo& info : tier.List().value_or(Infos())) {
      own.add_names(info.name);
      own.add_records(EncodeRunRecord(info));
      own.add_pinned(info.pinned);
      own.add_exported(info.exported);
    }
    return absl::OkStatus();
  }));
  Infos found;
  const auto unite = [&](const Grouped<proto::LocalListing>& all) -> absl::StatusOr<std::string> {
    for (const proto::LocalListing& listing : all.distinct) {
      for (int i = 0; i < listing.names_size(); ++i) {
        if (std::ranges::count(found, listing.names(i), &CheckpointInfo::name) > 0) continue;
        SK_ASSIGN_OR_RETURN(const auto record, DecodeRunRecord(listing.records(i)));
        CheckpointInfo& info = found.emplace_back(record.value_or(RunRecord()), listing.names(i));
        info.condition = Condition::kCommitted;
        info.pinned = listing.pinned(i);
        info.exported = listing.exported(i);
        info.local = true;
      }
    }
    return "";
  };
  SK_RETURN_IF_ERROR(operation.DistinctRound<std::string>(own, unite).status());
  std::ranges::sort(found, {}, &CheckpointInfo::sequence);
  return found;
}

absl::StatusOr<FileHolders> FindHolders(Operation& operation, const LocalCheckpoint& checkpoint,
                                        bool check) {
  SK_ASSIGN_OR_RETURN(const Numbers held, operation.WorkWithResult([&] {
    return WritersHeld(checkpoint, check, operation.workers());
  }));
  const auto list = [&](const auto& all) { return ListHolders(checkpoint.rows, all, check); };
  SK_ASSIGN_OR_RETURN(const Numbers flat, operation.Round<Numbers>(held, list));
  FileHolders holders;
  for (auto count = flat.begin(); count != flat.end(); count += 1 + *count) {
    holders.emplace_back(count + 1, count + 1 + *count);
  }
  return holders;
}

SpreadCheckpoint SpreadOf(const LocalCheckpoint& checkpoint, const FileHolders& holders,
                          const Nodes& nodes, int rank) {
  SpreadCheckpoint spread{
      checkpoint.folder,
      {checkpoint.save_id, *checkpoint.catalog, checkpoint.rows, checkpoint.record()}};
  const auto is_beside = [&](int other) { return &nodes.Beside(other) == &nodes.Beside(rank); };
  for (const std::vector<int>& ranks : holders) {
    const int server = ranks.empty() ? 0 : ranks[0];
    spread.servers.push_back(server);
    spread.readers.push_back(std::ranges::any_of(ranks, is_beside) ? rank : server);
  }
  return spread;
}

}  // namespace shardkeep

#include "shardkeep/storage/foreign/torch/archive_file.h"

#include "shardkeep/base/status.h"

namespace shardkeep {

absl::StatusOr<pickle::Graph> ArchiveFile::Open(ForeignReader& checkpoint,
                                                const std::string& name) {
  SK_ASSIGN_OR_RETURN(file, checkpoint.AddFile(name));
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint.Handle(file));
  auto opened = TorchArchive::Open(*handle, {0, handle->size()});
  if (!opened.ok()) return checkpoint.BlameAny(file, opened.status());
  archive = opened->archive;
  if (const Zip* zip = archive->zip()) {
    checkpoint.AddToId(zip->id());
    checkpoint.AddChecker(file, [own = archive](ReadFile& from, ForeignReader&) {
      return own->zip()->CheckCrcs(from);
    });
  }
  return std::move(opened->graph);
}

RankLeaf ArchiveFile::HoldingOf(int rank, TorchLeaf leaf) const {
  RankLeaf holding{rank};
  for (auto& [box, tensor] : std::exchange(leaf.parts, {})) {
    RankLeaf::Part& part = holding.parts.emplace_back();
    if (leaf.may_tie) part.identity = tensor.Identity();
    part.shard = {{rank, std::move(box)},
                  file,
                  [own = archive, view = tensor](ReadFile& from, ForeignReader& /*checkpoint*/) {
                    return own->Locate(from, view);
                  }};
    part.print = ViewFingerprint(archive->CrcOf(tensor), tensor.storage_size, tensor.elements);
  }
  holding.leaf = std::move(leaf);
  return holding;
}

}  // namespace shardkeep

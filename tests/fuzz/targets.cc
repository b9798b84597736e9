// The libFuzzer targets for the parsers of checkpoint files, which test_fuzz.py runs.
// $SHARDKEEP_FUZZ_TARGET picks one: pickle, zip, safetensors or index.
//
// Whatever a parser accepts is also read and laid out for export, since its numbers are trusted
// from then on.
#include <algorithm>
#include <cstdlib>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/torch/zip.h"
#include "shardkeep/storage/memory_store.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// The most bytes that are read of each piece. A view may claim terabytes.
constexpr int64_t kMostRead = 1 << 10;
constexpr int kMostRanks = 8;

void Put(const Location& location, std::string_view bytes) {
  const auto file = location.store().Create(location.path(), 0).value();
  if (!file->WriteAt(0, AsBytes(bytes)).ok()) std::abort();
}

absl::StatusOr<std::string> ReadPiece(CheckpointReader& checkpoint, int entry, const Piece& piece) {
  SK_ASSIGN_OR_RETURN(const Extent extent, checkpoint.Locate(entry, 0, piece));
  SK_ASSIGN_OR_RETURN(const auto file, checkpoint.Handle(extent.file));
  if (extent.offset < 0 || extent.size > file->size() - extent.offset) std::abort();
  return ReadString(*file, extent.offset, std::min(extent.size, kMostRead));
}

void Use(const Location& location) {
  const auto opened = OpenCheckpoint(location);
  if (!opened.ok()) return;
  CheckpointReader& checkpoint = **opened;
  const Catalog& catalog = checkpoint.catalog();
  if (!DecodeCatalog(EncodeCatalog(catalog)).ok()) std::abort();
  for (int f = 0; f < std::ssize(checkpoint.summary().stored_files()); ++f) {
    checkpoint.Audit(f).IgnoreError();
  }
  Contents contents{catalog, std::vector<std::string>(catalog.entries.size()), {}, 1 << 10};
  for (int rank = 0; rank < std::min(WriterCount(catalog), kMostRanks); ++rank) {
    for (const auto& [entry, box] : WritesOf(catalog, rank)) {
      contents.values[entry] = ReadPiece(checkpoint, entry, {rank, box}).value_or("");
    }
  }
  if (checkpoint.summary().format == "native" || catalog.world_size > kMostRanks ||
      std::ranges::any_of(catalog.entries, &Entry::differs)) {
    return;
  }
  for (const auto lay_out : {LayOutHuggingFace, LayOutTorchFile, LayOutDcp}) {
    Outputs outputs;
    lay_out(contents, outputs).IgnoreError();
  }
}

// Returns a torch.save archive of `pickle`, with some storages, and CRCs that match. With
// `is_script`, the result is a TorchScript archive whose constants are `pickle` too.
std::string ArchiveOf(std::string_view pickle, bool is_script = false) {
  FramedFile file("");
  ZipWriter zip(file);
  zip.Add("archive/data.pkl", pickle);
  if (is_script) {
    zip.Add("archive/constants.pkl", pickle);
    zip.Add("archive/code/__torch__.py", "class Net(Module):\n  __buffers__ = [\"weight\", ]\n");
  }
  for (const char key : std::string_view("01234567")) {
    zip.Add(std::string("archive/data/") + key, std::string(kMostRead, key));
  }
  zip.Finish();
  std::string bytes(file.size(), '\0');
  file.Frame({0, file.size()}, AsWritableBytes(bytes).data());
  return bytes;
}

// Parses `bytes` as the pickle of a torch.save file, of a TorchScript archive and of each of
// DeepSpeed's files, and as DCP's metadata.
void FuzzPickle(const Location& folder, std::string_view bytes) {
  const std::string archive = ArchiveOf(bytes);
  Put(folder / "file", archive);
  Use(folder / "file");
  Put(folder / "script", ArchiveOf(bytes, true));
  Use(folder / "script");
  for (const bool is_stage_3 : {false, true}) {
    const Location tag(MakeMemoryStore(), "/input");
    const TagFolder names{.has_model_per_rank = is_stage_3};
    for (int rank = 0; rank < 2; ++rank) {
      if (is_stage_3 || rank == 0) Put(tag / names.ModelFile(rank), archive);
      Put(tag / names.OptimizerFile(rank), archive);
    }
    Use(tag);
  }
  Put(folder / ".metadata", bytes);
  Put(folder / "__0_0.distcp", archive + std::string(16 * kMostRead, '\0'));
  Use(folder);
}

// Parses `bytes` as an index. The checksum is appended here, because a fuzzed one would get nearly
// every input refused.
void FuzzIndex(const Location& folder, std::string_view bytes) {
  std::string sealed(bytes);
  const std::string any = EncodeIndex({});
  sealed += any[any.size() - 1 - sizeof(uint64_t)];
  AppendFixed64(Checksum(bytes), sealed);
  Put(folder / kIndexName, sealed);
  Use(folder);
}

}  // namespace
}  // namespace shardkeep

#pragma GCC diagnostic ignored "-Wmissing-declarations"
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardkeep;
  static const char* const chosen = std::getenv("SHARDKEEP_FUZZ_TARGET");
  const std::string_view target = chosen == nullptr ? "" : chosen;
  const std::string_view bytes(reinterpret_cast<const char*>(data), size);
  const Location folder(MakeMemoryStore(), "/input");
  if (target == "pickle") {
    FuzzPickle(folder, bytes);
  } else if (target == "index") {
    FuzzIndex(folder, bytes);
  } else if (target == "zip" || target == "safetensors") {
    // OpenCheckpoint picks the parser by the file's content, so these two targets differ only in
    // their seed inputs.
    Put(folder / "file", bytes);
    Use(folder / "file");
  } else {
    std::abort();
  }
  return 0;
}

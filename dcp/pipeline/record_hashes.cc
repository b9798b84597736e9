#include "shardkeep/dcp/pipeline/record_hashes.h"

#include <algorithm>
#include <atomic>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/copier.h"

namespace shardkeep {
namespace {

// The format fixes this size.
constexpr int64_t kHashedChunk = 256 << 10;
constexpr int64_t kChunkAlignment = 64;

// A part of a wanted fragment that is hashed by itself.
struct HashedChunk {
  size_t wanted = 0;
  Range bytes;
  // Where the chunk goes in the buffer of its task.
  int64_t place = 0;
};

std::vector<std::vector<HashedChunk>> TasksFor(std::span<const Fragment> wanted) {
  std::vector<std::vector<HashedChunk>> tasks;
  int64_t used = kBufferSize;
  for (size_t w = 0; w < wanted.size(); ++w) {
    const Range bytes = wanted[w].bytes;
    for (int64_t start = bytes.start; start < bytes.stop; start += kHashedChunk) {
      const int64_t size = std::min(kHashedChunk, bytes.stop - start);
      if (used + size > kBufferSize) {
        tasks.emplace_back();
        used = 0;
      }
      tasks.back().push_back({w, {start, start + size}, used});
      used += RoundUp(size, kChunkAlignment);
    }
  }
  return tasks;
}

}  // namespace

absl::StatusOr<std::vector<WideHash>> HashRecords(const RecordSource& source,
                                                  std::span<const Fragment> wanted,
                                                  Workers& workers) {
  const std::vector<std::vector<HashedChunk>> tasks = TasksFor(wanted);
  std::vector<WideHash> hashes(wanted.size());
  const bool has_gpu = source.device != nullptr;
  const auto hash_task = [&](int64_t t) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const Buffer buffer, Buffer::For(source.device));
    std::vector<Fragment> fragments;
    for (const HashedChunk& chunk : tasks[t]) {
      // Without a GPU all chunks take turns in one place, which stays in the CPU's cache.
      fragments.push_back(
          {wanted[chunk.wanted].record, chunk.bytes, buffer.data() + (has_gpu ? chunk.place : 0)});
    }
    if (has_gpu) {
      Copier copier;
      copier.OverwriteGaps();
      SK_RETURN_IF_ERROR(source.fetch(fragments, copier));
      SK_RETURN_IF_ERROR(copier.Finish());
    }
    for (size_t i = 0; i < fragments.size(); ++i) {
      const auto& [record, bytes, out] = fragments[i];
      const std::byte* data = source.find ? source.find(*record, bytes) : nullptr;
      if (data == nullptr) SK_RETURN_IF_ERROR(source.fill({&fragments[i], 1}, Reuse::kSoon));
      const size_t w = tasks[t][i].wanted;
      const WideHash part = WideHashOf(std::span(data != nullptr ? data : out, bytes.size()),
                                       bytes.start - wanted[w].bytes.start);
      std::atomic_ref(hashes[w].low) += part.low;
      std::atomic_ref(hashes[w].high) += part.high;
    }
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(workers.ForEach(std::ssize(tasks), has_gpu ? 2 : 1, hash_task));
  return hashes;
}

}  // namespace shardkeep

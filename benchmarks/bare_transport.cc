#include "bare_transport.h"

#include <mpi.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <numeric>

namespace shardkeep::bench {
namespace {

constexpr int64_t kUnit = 4096;

MPI_Datatype Unit() {
  static MPI_Datatype unit = [] {
    MPI_Datatype type = MPI_DATATYPE_NULL;
    MPI_Type_contiguous(kUnit, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
  }();
  return unit;
}

std::span<std::byte> MapHugePages(size_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  ::madvise(data, size, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), size};
}

void Unmap(std::span<std::byte> memory) {
  if (!memory.empty()) ::munmap(memory.data(), memory.size());
}

}  // namespace

BareTransport::BareTransport(int64_t own_bytes) {
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const int count = std::max(static_cast<int>(own_bytes / kUnit), 1);
  counts_.resize(ranks);
  MPI_Allgather(&count, 1, MPI_INT, counts_.data(), 1, MPI_INT, MPI_COMM_WORLD);
  offsets_.resize(ranks + 1);
  std::partial_sum(counts_.begin(), counts_.end(), offsets_.begin() + 1);
  own_ = MapHugePages(count * kUnit);
  std::ranges::fill(own_, std::byte{1});
}

BareTransport::~BareTransport() {
  Unmap(whole_);
  Unmap(own_);
}

void BareTransport::Gather() {
  if (rank_ == 0 && whole_.empty()) whole_ = MapHugePages(offsets_.back() * kUnit);
  MPI_Gatherv(own_.data(), counts_[rank_], Unit(), whole_.data(), counts_.data(), offsets_.data(),
              Unit(), 0, MPI_COMM_WORLD);
}

void BareTransport::Scatter() {
  MPI_Scatterv(whole_.data(), counts_.data(), offsets_.data(), Unit(), own_.data(), counts_[rank_],
               Unit(), 0, MPI_COMM_WORLD);
}

}  // namespace shardkeep::bench

// Divides an exchange into waves, which are planned and moved one after the other. In a gather, a
// scatter or a load by rank 0 alone, that rank has a request or an order for each piece of each
// tensor on each rank. Waves keep its memory from growing with that product. Exchange calls
// Waves::Agree.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/payload.h"
#include "shardkeep/dcp/exchange/supply.h"

namespace shardkeep {

// About the most pieces that the busiest rank has in one wave.
inline constexpr int64_t kPiecesInWave = 16 << 10;

// Returns a Supply::WaveKey that follows the entries. In a small job, many entries share a key,
// which keeps the ranks' tallies short.
inline int64_t WaveKeyByEntry(const ReadRequest& request, int ranks) {
  return request.entry / CeilDiv(kPiecesInWave / 16, ranks);
}

class Waves {
 public:
  // Collective. Returns the waves of this rank's `requests`, which must outlive the result. All
  // ranks get the same number of waves, which is at least 1.
  static absl::StatusOr<Waves> Agree(Operation& operation, const Supply& supply,
                                     std::span<ReadRequest> requests);

  // The steps of Agree. Weigh returns how many pieces `requests` have under each of the supply's
  // wave keys. Merge combines the tallies of several ranks into that of the busiest rank. Cut
  // returns the first key of each wave but the first.
  static Tally Weigh(const Supply& supply, std::span<const ReadRequest> requests);
  static Tally Merge(const Supply& supply, const std::vector<Tally>& tallies);
  static std::vector<int64_t> Cut(const Tally& pieces);
  Waves(const Supply& supply, std::span<ReadRequest> requests, const std::vector<int64_t>& cuts);

  int64_t count() const { return std::ssize(members_); }
  // Returns the requests of a wave, with one for each piece. They are valid until the next call.
  std::span<ReadRequest> Open(int64_t wave);

 private:
  std::span<ReadRequest> requests_;
  // For each wave, the positions of its requests.
  std::vector<std::vector<int>> members_;
  std::vector<ReadRequest> opened_;
};

}  // namespace shardkeep

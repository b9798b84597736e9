// Where ZeRO puts each parameter's elements in the flat tensors that the ranks save. Used by
// zero_reader.cc.
//
// The optimized parameters fall into flat groups, of which every rank saves one flat tensor each.
//
//   ZeRO 1 and 2   A flat group is a parameter group. Its parameters are joined, and the result is
//                  cut into one run for each rank:    rank 0 [a a a a]  rank 1 [a b b b]
//   ZeRO 3         A flat group is some or all of a parameter group. Each parameter is padded and
//                  cut, and a rank joins its cuts:    rank 0 [a a a b b]  rank 1 [a a - b -]
#pragma once

#include <string_view>
#include <vector>

#include "shardkeep/storage/foreign/torch/object_tree.h"
#include "shardkeep/storage/foreign/torch/pickled_values.h"

namespace shardkeep {

struct ZeroParameter {
  // The parameter's name, as a node of the model file's pickle.
  const pickle::Node* name = nullptr;
  Dims shape;
};

// Returns the parameters in a dict from names to shapes, in order.
absl::StatusOr<std::vector<ZeroParameter>> ZeroParametersIn(const pickle::Node& shapes,
                                                            pickle::Visits& visits);

// One flat group, which looks at one rank's partition at a time.
class FlatGroup {
 public:
  // `gaps` lists the unused elements after each parameter under ZeRO 1 and 2, or is None.
  static absl::StatusOr<FlatGroup> Make(std::vector<ZeroParameter> parameters, bool is_stage_3,
                                        int world_size, const pickle::Node& gaps);

  const std::vector<ZeroParameter>& parameters() const { return parameters_; }

  // Makes `rank` the current rank, whose flat weights have `length` elements. Under ZeRO 1 and 2,
  // the ranks must come in order from rank 0. Returns DataLoss if the lengths so far cannot be
  // those of these parameters.
  absl::Status MoveTo(int rank, int64_t length);

  // Returns the current rank's shards of parameter `i`, as a leaf without a path. `flat` is the
  // rank's flat weights, or a tensor that is laid out like them and may be longer.
  TorchLeaf ShardsOf(size_t i, const TorchTensor& flat) const;

 private:
  std::vector<ZeroParameter> parameters_;
  // Each parameter's first element: in the joined parameters under ZeRO 1 and 2, and in a rank's
  // flat tensor under ZeRO 3. One more item marks the end.
  std::vector<int64_t> starts_ = {0};
  bool is_stage_3_ = false;
  int world_size_ = 1;
  int rank_ = 0;
  // Under ZeRO 1 and 2, the current rank's range of the joined parameters.
  Range held_;
};

}  // namespace shardkeep
